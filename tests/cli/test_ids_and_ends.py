"""A run keeps the rule that made its ids, and stops at the token that it was trained to end on."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from jaxtrain.config.sources import resolve
from jaxtrain.data.preparation.prompts import encode_prompt
from jaxtrain.data.records.record import Record
from jaxtrain.data.text.passages import encode_passages
from jaxtrain.data.text.record_text import render_record
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes.parts.tokenizers import choose_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_an_older_run_keeps_its_ids_and_a_run_that_starts_from_it_does_not(tmp_path):
    vocabulary = {token: id_ for id_, token in enumerate(["<s>", "</s>", "▁", "\n", "a", "b"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", "</s>"])
    start = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.post_processor = start
    old = shutil.copytree(FIXTURES / "format_1" / "run", tmp_path / "old")
    (old / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")

    def spelled(tokenizer):
        passages = render_record(Record("completion", ["a", "b</s>"]), tokenizer).passages
        ids = [id_ for piece in encode_passages(tokenizer, passages) for id_ in piece]
        asked = encode_prompt(tokenizer, "a", "completion")
        assert ids[: len(asked)] == asked
        return "".join(map(backend.id_to_token, ids))

    resumed = choose_tokenizer(resolve({"run_dir": str(old)}), pytest.fail)
    assert spelled(resumed) == spelled(tokenizer_in(old)) == "<s>a\n▁b</s></s>"
    assert resumed.files() == {"tokenizer.json": backend.to_str()}  # What its fingerprint hashed.

    config = resolve({"run_dir": str(tmp_path / "new"), "model": {"pretrained": str(old)}})
    started = choose_tokenizer(config, pytest.fail)
    for name, text in started.files().items():
        (old / name).write_text(text, encoding="utf-8")
    assert spelled(started) == spelled(tokenizer_in(old)) == "<s>▁a\nb</s>"
    assert tokenizer_in(old).fingerprint == started.fingerprint != resumed.fingerprint


def test_a_base_model_tuned_on_chats_stops_here_and_in_transformers(command, logged, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    base, run, out, chats = (tmp_path / name for name in ("base", "run", "out", "chats.jsonl"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(byte_tokenizer().to_json()),
        eos_token="<|endoftext|>",
        chat_template=CHATML,
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    shape = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **ids)
    transformers.LlamaForCausalLM(shape).save_pretrained(base)
    chat = [{"role": "user", "content": "Tree?"}, {"role": "assistant", "content": "Elm."}]
    chats.write_text((json.dumps({"messages": chat}) + "\n") * 10)

    command(
        *("--data", chats, f"run_dir={run}", f"model.pretrained={base}", "samples.every=0"),
        *("data={seq_len: 32, batch_size: 8}", f"data.tasks.{chats.stem}.val_path={chats}"),
        *("train={steps: 40, exact_match: 2, tensorboard: false}", "optimizer.lr=0.02"),
    )
    assert logged(run, "val/exact_match")[40] == 1
    assert command("generate", run, "--prompt", "Tree?", "--temperature", 0).out == "Tree?\nElm.\n"

    command("export", run, "--out", out)
    prompt = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(
        chat[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    written = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0]
    assert tokenizer.decode(written[prompt["input_ids"].shape[1] :]) == "Elm.<|im_end|>"
