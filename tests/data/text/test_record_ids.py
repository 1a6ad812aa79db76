"""Ids and scored positions, against `transformers` and `tokenizers` themselves."""

import itertools
import json
import re

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

from jaxtrain.data.preparation.prompts import encode_prompt
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import prepare_tasks
from jaxtrain.data.records.record import UNSCORED, Record
from jaxtrain.data.text.passages import encode_passages
from jaxtrain.data.text.record_text import render_record
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import DataError

END = "<|endoftext|>"
BYTES = byte_tokenizer()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A system turn always, with the date and the tools; trimmed turns; a call in place of the text.
LIKE_LLAMA_3 = """\
{{- bos_token }}<|head|>system<|body|>Year: {{ strftime_now('%Y') }}
{% if tools is not none %}{% for tool in tools %}{{ tool | tojson(indent=2) }}
{% endfor %}{% endif %}
{%- if messages[0]['role'] == 'system' %}
{{- messages[0]['content'] | trim }}{% set messages = messages[1:] %}
{%- endif %}<|eot|>
{%- for m in messages %}<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|body|>
{%- if m.role == 'assistant' %}{% generation %}
{%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}<|eom|>
{%- else %}{{ m.content | trim }}<|eot|>{% endif %}{% endgeneration %}
{%- elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>
{%- else %}{{ m.content | trim }}<|eot|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"""
# Reasoning only after the last question, and an empty block in a last answer that has none.
LIKE_QWEN_3 = """\
{% set ns = namespace(asked=-1) %}{% set opens_with = messages[0]['role'] %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}
{% endfor %}
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.index0 > ns.asked and (loop.last or m.reasoning_content) %}
<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "<mm> in Århus"}}]
CALLS = [{"type": "function", "function": {"name": "rain", "arguments": {"town": "Århus"}}}]
TURNS = [
    ("system", "Be brief."),
    ("user", "Is it wet?"),
    ("assistant", "", {"tool_calls": CALLS, "reasoning_content": "I can look."}),
    ("tool", '3 "mm"'),
    ("assistant", "Yes, it is."),
    ("user", "Sure?"),
    ("assistant", "No idea.", {UNSCORED: True}),
    ("user", "And now?"),
    ("assistant", "It is dry.", {"reasoning_content": "The sun is out."}),
]
PLAIN = [("user", "Is it wet?"), ("assistant", "Yes"), ("user", "Sure?"), ("assistant", "No")]
CORPUS = ["Is it wet? Yes, it is.\n\nUser:\nAssistant: No Sure? Phrase Yes [/INST] </s>"] * 3


def merging(template, eos=END):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder, backend.post_processor = (
        tokenizers.decoders.ByteLevel(),
        processors.ByteLevel(),
    )
    names = ["<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "<|eom|>", "<s>", END]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=names, initial_alphabet=alphabet)
    backend.train_from_iterator(CORPUS, trainer)
    settings = {"chat_template": template, "bos_token": "<s>", "eos_token": eos}
    return Tokenizer(backend.to_str(), settings)


def like_llama_2(kind):
    """Marks the start of a text with "▁", in one of the three ways that published files do."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    words = [word for text in CORPUS for word in text.replace("</s>", "").split()]
    trainer = trainers.BpeTrainer(initial_alphabet=list("\n</s>abc"))
    backend.train_from_iterator(words, trainer)
    if kind != "metaspace":
        backend.pre_tokenizer = None
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(marks)
    is_normalized = kind == "normalized"
    backend.add_special_tokens([AddedToken(t, normalized=is_normalized) for t in ("<s>", "</s>")])
    start = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return backend


LLAMA_2 = {kind: like_llama_2(kind) for kind in ("metaspace", "prepend", "normalized")}


def encoded(record, tokenizer):
    """The ids of each passage, and whether each is scored."""
    found = []
    for passage in render_record(record, tokenizer).passages:
        pieces = zip(passage.pieces, encode_passages(tokenizer, [passage]), strict=True)
        pairs = [(id_, piece.scored) for piece, ids in pieces for id_ in ids]
        found.append(([id_ for id_, _ in pairs], [scored for _, scored in pairs]))
    return found


def shown(record, tokenizer):
    """Each passage, with what is scored in brackets."""
    texts = []
    for ids, scored in encoded(record, tokenizer):
        runs = itertools.groupby(zip(ids, scored, strict=True), key=lambda pair: pair[1])
        parts = [(tokenizer.decode(id_ for id_, _ in run), flag) for flag, run in runs]
        texts.append("".join(f"[{text}]" if flag else text for text, flag in parts))
    return texts


def theirs(tokenizer):
    transformers = pytest.importorskip("transformers")
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.settings)


def assert_agrees(record, tokenizer, reference):
    """Each answer, in turn, is scored behind the ids that `reference` would prompt it with."""
    answers = []
    for ids, scored in encoded(record, tokenizer):
        edges = [n for n, (a, b) in enumerate(itertools.pairwise([*scored, False]), 1) if a != b]
        answers += [(ids[:a], ids[:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    turns = [turn for turn, is_scored in enumerate(record.scored) if is_scored]
    options = {"tools": record.tools, "return_dict": False}
    for turn, (prompt, whole) in zip(turns, answers, strict=True):
        before, chat = record.messages[:turn], record.messages[: turn + 1]
        assert prompt == reference.apply_chat_template(
            before, add_generation_prompt=True, **options
        )
        expected = reference.apply_chat_template(chat, **options)
        assert whole == expected[: len(whole)] and whole[-1] in tokenizer.stop_ids
        assert not reference.decode(expected[len(whole) :]).strip()


@pytest.mark.parametrize("template, passages", [(LIKE_LLAMA_3, 1), (LIKE_QWEN_3, 2)])
def test_a_chat_with_tools_agrees_with_transformers(template, passages):
    tokenizer, record = merging(template), Record("chat", TURNS, TOOLS)
    assert len(encoded(record, tokenizer)) == passages
    assert_agrees(record, tokenizer, theirs(tokenizer))


def test_scored_positions_are_those_of_the_templates_generation_tags():
    tokenizer, record = merging(LIKE_LLAMA_3), Record("chat", TURNS[:5], TOOLS)
    expected = theirs(tokenizer).apply_chat_template(
        record.messages, tools=TOOLS, return_dict=True, return_assistant_tokens_mask=True
    )
    assert encoded(record, tokenizer) == [(expected["input_ids"], expected["assistant_masks"])]


def test_a_template_that_rewrites_earlier_turns_scores_each_answer_once():
    first = "<|im_start|>user\nIs it wet?<|im_end|>\n<|im_start|>assistant\n"
    assert shown(Record("chat", PLAIN), merging(LIKE_QWEN_3)) == [
        f"{first}[<think>\n\n</think>\n\nYes<|im_end|>]",
        f"{first}Yes<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"
        "[<think>\n\n</think>\n\nNo<|im_end|>]",
    ]


@pytest.mark.parametrize(
    "template, ending",
    [
        (LIKE_LLAMA_3, "<|head|>assistant<|body|>[Yes<|eot|>]"),
        (LIKE_QWEN_3, "<|im_start|>assistant\n[<think>\n\n</think>\n\nYes<|im_end|>]"),
    ],
)
def test_a_chat_may_open_with_the_assistant(template, ending):
    (text,) = shown(Record("chat", [("assistant", "Yes")]), merging(template))
    assert text.endswith(ending)


def test_the_default_template_writes_tools_calls_results_and_reasoning():
    call = '{"name": "rain", "arguments": {"town": "Århus"}}'
    assert shown(Record("chat", TURNS, TOOLS), BYTES) == [
        f"Tools:\n{json.dumps(TOOLS[0], ensure_ascii=False)}\nSystem:\nBe brief.\n"
        "User:\nIs it wet?\nAssistant:\n"
        f"[<think>\nI can look.\n</think>\n<tool_call>\n{call}\n</tool_call>{END}]"
        f'Tool:\n3 "mm"\nAssistant:\n[Yes, it is.{END}]User:\nSure?\nAssistant:\nNo idea.{END}'
        f"User:\nAnd now?\nAssistant:\n[<think>\nThe sun is out.\n</think>\nIt is dry.{END}]"
    ]


def prepared(tmp_path, rows, tokenizer, seq_len=256, val_fraction=0.0):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    specs = [TaskSpec("a", str(tmp_path / "a.jsonl"))]
    return prepare_tasks(specs, tokenizer, seq_len=seq_len, val_fraction=val_fraction, seed=0)


def test_what_a_template_leaves_out_is_noted():
    no_system = CHATML.replace("in messages", "in messages if m.role != 'system'")
    turns = [*TURNS[:2], ("assistant", "Wait.", TURNS[2][2])]
    assert render_record(Record("chat", turns, TOOLS), merging(no_system)).notes == [
        f"leaves out {what}"
        for what in ("`reasoning_content`", "`tool_calls`", "`tools`", "system turns")
    ]
    assert not render_record(Record("chat", TURNS, TOOLS), merging(LIKE_QWEN_3)).notes
    named = [("user", "Hi", {"name": "Ann"}), ("assistant", "Hi")]
    assert render_record(Record("chat", named), BYTES).notes == ["leaves out `name`"]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_scored_under_each_of_its_names(name, tmp_path, caplog):
    tokenizer = merging(LIKE_QWEN_3.replace("reasoning_content", name))
    answer = {"role": "assistant", "content": "No", name: "The sun is out."}
    rows = [{"messages": [{"role": "user", "content": "Wet?"}, answer]}]
    for each in (tokenizer, merging(LIKE_QWEN_3), BYTES):
        ((_, ids, *_),) = prepared(tmp_path, rows, each).parts["a"].train.questions.some(1)
        assert "<think>\nThe sun is out.\n</think>" in each.decode(ids)
    assert "leaves out" not in caplog.text


def test_a_note_is_given_once_with_its_count_also_from_the_cache(tmp_path, caplog):
    tokenizer = merging(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    rows = [{"messages": Record("chat", TURNS[:1] * (n < 9) + PLAIN).messages} for n in range(10)]
    for _ in range(2):
        caplog.clear()
        prepared(tmp_path, rows, tokenizer, val_fraction=0.3)
        assert caplog.text.count("the chat template") == 1
        assert re.search(r"In 9 record.* the chat template leaves out system turns", caplog.text)


def test_an_answer_that_the_template_cannot_write_is_refused():
    with pytest.raises(DataError, match="nothing of turn 3, an answer that has tool_calls"):
        render_record(Record("chat", TURNS, TOOLS), merging(CHATML))


def test_a_record_of_several_passages_counts_as_one(tmp_path):
    tokenizer, record = merging(LIKE_QWEN_3), Record("chat", PLAIN)
    (first, scored), (last, last_scored) = encoded(record, tokenizer)
    tasks = prepared(tmp_path, [{"messages": record.messages}] * 2, tokenizer, len(first))
    counts = tasks.parts["a"].train.records
    assert (counts.records, counts.truncated, counts.dropped) == (2, 2, 0)
    assert tasks.parts["a"].train.targets == 2 * sum(scored + last_scored[: len(first) + 1])
    assert [p.ids + p.answer for p in tasks.parts["a"].train.questions.some(9)] == [last[:-1]] * 2


def test_generation_stops_at_each_token_that_ends_an_answer():
    def stops(template):
        tokenizer = merging(template)
        return {tokenizer.decode([id_]) for id_ in tokenizer.stop_ids}

    assert stops(CHATML) == stops(LIKE_QWEN_3) == {END, "<|im_end|>"}
    assert stops(LIKE_LLAMA_3) == {END, "<|eot|>", "<|eom|>"}


def test_a_template_with_no_end_token_gets_one_and_a_token_across_the_cue_is_scored():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    assert shown(Record("chat", PLAIN), merging(template)) == [
        f"user: Is it wet?\nassistant:[ Yes{END}]",
        f"user: Is it wet?\nassistant: Yes\nuser: Sure?\nassistant:[ No{END}]",
    ]


def test_a_cue_that_the_answer_does_not_follow_is_noted():
    tokenizer = merging(CHATML.replace("assistant\n", "assistant\n<think>"))
    record = Record("chat", PLAIN[:2])
    assert shown(record, tokenizer)[0].endswith("assistant\n[Yes<|im_end|>]")
    assert "cues an answer with other text" in render_record(record, tokenizer).notes[0]


WORDS = st.lists(st.sampled_from(["Phrase", "it", "Yes,", "a\nb"]), min_size=1).map(" ".join)


@pytest.mark.parametrize("kind", LLAMA_2)
@given(prompt=WORDS, answer=WORDS)
def test_a_tokenizer_that_marks_the_start_gives_the_ids_of_the_whole_text(kind, prompt, answer):
    backend = LLAMA_2[kind]
    tokenizer, end = Tokenizer(backend.to_str()), [backend.token_to_id("</s>")]
    for text in (prompt, f"<s>{prompt}</s>\n"):
        assert encoded(Record("text", text), tokenizer)[0][0] == backend.encode(prompt).ids + end
    ((ids, scored),) = encoded(Record("completion", [prompt, answer]), tokenizer)
    assert ids == backend.encode(f"{prompt}\n{answer}").ids + end
    asked = encode_prompt(tokenizer, prompt, "completion")
    assert asked == ids[: scored.index(True)] == backend.encode(f"{prompt}\n").ids


@pytest.mark.parametrize("kind", LLAMA_2)
@pytest.mark.parametrize("template", [None, "<s>{% for m in messages %}{{ m.content }}"])
def test_a_chats_end_is_one_token_and_its_history_is_prompted_as_trained(kind, template):
    ending = "{{ '</s>' if m.role == 'assistant' else ' [/INST]\n' }}{% endfor %}"
    backend, record = LLAMA_2[kind], Record("chat", PLAIN)
    tokenizer = Tokenizer(backend.to_str(), template and {"chat_template": template + ending})
    ((ids, scored),) = encoded(record, tokenizer)
    tokens = [backend.id_to_token(id_).lstrip("▁") for id_ in itertools.compress(ids, scored)]
    assert "".join(tokens) == "Yes</s>No</s>" and tokens.count("</s>") == 2
    last_answer = len(ids) - scored[::-1].index(False)
    assert encode_prompt(tokenizer, record.messages[:-1]) == ids[:last_answer]
    if template is None and kind != "normalized":
        text = "User:\nIs it wet?\nAssistant:\nYes</s>User:\nSure?\nAssistant:\nNo</s>"
        assert ids == backend.encode(text).ids


def test_a_prompt_that_ends_in_a_space_keeps_the_ids_that_it_has_in_use():
    backend = LLAMA_2["metaspace"]
    ((ids, scored),) = encoded(Record("completion", ["Sure? ", "Yes"]), Tokenizer(backend.to_str()))
    assert ids[: scored.index(True)] == backend.encode("Sure? ").ids
    assert "".join(map(backend.id_to_token, ids)) == "<s>▁Sure?▁Yes</s>"


def test_a_texts_own_end_is_not_doubled():
    assert shown(Record("completion", ["Up?", f"down{END}"]), BYTES) == [f"Up?\n[down{END}]"]
    for tokenizer, end in ((BYTES, END), (merging(CHATML), "<|im_end|>")):
        marked = Record("chat", [PLAIN[0], ("assistant", f"Yes{end}\n")])
        assert encoded(marked, tokenizer) == encoded(Record("chat", PLAIN[:2]), tokenizer)
    formatted = Record("completion", ["Up?", "down<|im_end|>\n"])
    assert shown(formatted, merging(CHATML)) == ["Up?\n[down<|im_end|>]"]
