"""`eval --harness` gives what lm-evaluation-harness gives with `transformers`."""

import json
import random
import sys
from importlib.machinery import PathFinder

import pytest
import tokenizers

import jaxtrain
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from tests import processes

lm_eval = pytest.importorskip("lm_eval")

MAX_LEN = 64
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
WRITING = {"until": ["e", "\n\n"], "max_gen_toks": 12, "do_sample": False}
KINDS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {"output_type": "generate_until", "generation_kwargs": WRITING},
    "follow": {
        "output_type": "loglikelihood",
        "doc_to_target": "{{choices[0]}}",
        "gen_prefix": "So ",
        "metric_list": [{"metric": "perplexity"}],
    },
}


def words(rng, most):
    return " ".join(rng.choices(["oak", "elm", "树", "ash.", "é"], k=rng.randint(1, most)))


def records(count=6):
    rng = random.Random(0)
    return [
        {"question": words(rng, 8), "text": words(rng, 50), "answer": "elm", "label": number % 3}
        | {"choices": [f"{words(rng, 2)}{end}" for end in "123"]}
        for number in range(count)
    ]


def task_files(folder, kinds, rows=None, **changes):
    """Writes the records and a file for each kind, and gives the value of `--harness`."""
    data = folder / "records.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows or records()))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    for kind in kinds:
        task = {"task": kind, **shared, **KINDS[kind], **changes}
        (folder / f"{kind}.yaml").write_text(json.dumps(task))
    return ",".join(str(folder / f"{kind}.yaml") for kind in kinds)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, tuple(given), 0) for given in arguments]


def their_figures(backend, files, **options):
    from lm_eval.tasks import TaskManager

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It takes seconds.
        patch.setenv("DISABLE_MULTIPROC", "1")
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            backend, tasks=files.split(","), task_manager=manager, **options
        )
    return {
        f"{task}/{key.removesuffix(',none')}": value
        for task, figures in found["results"].items()
        for key, value in figures.items()
        if key.endswith(",none") and value != "N/A"
    }


def our_figures(command, source, files, *options):
    return json.loads(command("eval", source, "--harness", files, "--json", *options).out)


def assert_agree(ours, theirs):
    scores = {key: x for key, x in ours.items() if not key.endswith(("/records", "/shots"))}
    assert theirs
    assert scores == pytest.approx(theirs, rel=1e-3)


def backend_of(folder):
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    return pytest.importorskip("lm_eval.models.huggingface").HFLM(str(folder), device="cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The folder of a random Llama, whose tokenizer adds a start token."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("llama")
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    backend.add_special_tokens(["<s>"])
    start = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, start)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = transformers.LlamaConfig(
        **{"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2},
        **{"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id},
        **{"num_hidden_layers": 1, "max_position_embeddings": MAX_LEN, "initializer_range": 0.2},
    )
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    """A model from scratch, which has learned to answer `elm`."""
    folder = tmp_path_factory.mktemp("scratch")
    data = folder / "trees.jsonl"
    pairs = [{"prompt": row["question"], "completion": "elm"} for row in records(40)]
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    command(
        *("--data", data, f"run_dir={folder / 'run'}", "tokenizer.kind=byte", "samples.every=0"),
        f"model={{d_model: 32, num_heads: 2, num_layers: 1, max_len: {MAX_LEN}}}",
        *("data={seq_len: 48, batch_size: 8, pack: false}", "optimizer.lr=0.02"),
        "train={steps: 60, tensorboard: false}",
    )
    return folder / "run"


def test_each_request_gets_the_answer_of_transformers(llama):
    from jaxtrain.tools.harness.model import HarnessModel

    ours, theirs = HarnessModel(jaxtrain.load(llama), tokenizer_in(llama)), backend_of(llama)
    rng = random.Random(1)
    contexts = ["", "<s>oak", "oak  ", *(words(rng, 25) for _ in range(17))]
    assert max(len(context.encode()) for context in contexts) > MAX_LEN

    prompts = requests(*((context, WRITING) for context in contexts))
    written = theirs.generate_until(prompts)
    assert ours.generate_until(prompts) == written
    assert min(map(len, written)) < 6 < max(map(len, written))

    pairs = [(context, f" {words(rng, 4)}") for context in contexts] + [("", "<s>elm")]
    pairs += [(c, text[0]) for c, text in zip(contexts, written, strict=True) if text[:1].isalnum()]
    found, wanted = (side.loglikelihood(requests(*pairs)) for side in (ours, theirs))
    assert [x for x, _ in found] == pytest.approx([x for x, _ in wanted], rel=1e-4)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in wanted]
    assert {greedy for _, greedy in wanted} == {True, False}

    texts = requests(*(["a" * n] for n in (0, MAX_LEN - 1, MAX_LEN)), [words(rng, 99)])
    wanted = theirs.loglikelihood_rolling(texts)
    assert ours.loglikelihood_rolling(texts) == pytest.approx(wanted, rel=1e-4)


def test_each_kind_of_task_gets_the_figures_of_transformers(command, llama, tmp_path):
    backend, rows = backend_of(llama), records()
    for row in rows[::2]:  # Or else a random model would score 0 whatever it wrote.
        [row["answer"]] = backend.generate_until(requests((row["question"], WRITING)))
    files = task_files(tmp_path, ["choose", "roll", "write"], rows)
    ours = our_figures(command, llama, files)
    assert_agree(ours, their_figures(backend, files))
    assert (ours["write/exact_match"], ours["write/records"]) == (0.5, 6)


def test_chats_with_examples_get_the_figures_of_transformers(command, llama, tmp_path):
    files = task_files(tmp_path, ["choose", "follow"])
    ours = our_figures(command, llama, files, "--chat", "--shots", 2, "--limit", 4)
    options = {"apply_chat_template": True, "num_fewshot": 2, "limit": 4}
    assert_agree(ours, their_figures(backend_of(llama), files, **options))
    assert (ours["follow/records"], ours["follow/shots"]) == (4, 2)


class _FinderWithoutPyTorch(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ("torch", "transformers") else super().find_spec(name, path, target)


def _without_pytorch(*arguments):
    sys.meta_path[sys.meta_path.index(PathFinder)] = _FinderWithoutPyTorch
    with pytest.raises(ModuleNotFoundError):
        import torch  # noqa: F401
    processes.run_module("jaxtrain.main", *arguments)


def test_a_run_is_scored_without_pytorch(run, tmp_path):
    writing = {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 8}}
    files = task_files(tmp_path, ["choose", "roll"]), task_files(tmp_path, ["write"], **writing)
    arguments = "eval", run, "--harness", ",".join(files), "--chat"
    status, output = processes.run(_without_pytorch, *arguments)
    assert status == 0, output
    assert "write/exact_match  1\n" in output
    assert "choose/acc  " in output and "roll/bits_per_byte  " in output


def test_an_unsafe_task_is_not_even_imported_without_leave(command, run, tmp_path):
    file = task_files(tmp_path, ["choose"], unsafe_code=True)
    code = f"open({str(tmp_path / 'imported')!r}, 'w').close()\nsame = lambda docs: docs\n"
    (tmp_path / "own.py").write_text(code)
    (outer := tmp_path / "outer.yaml").write_text(
        f"include: {file}\nprocess_docs: !function own.same"
    )
    assert "--trust-code" in command("eval", run, "--harness", outer, status=2).err
    assert not (tmp_path / "imported").exists()
    assert "choose/acc" in our_figures(command, run, outer, "--trust-code")
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, ["--shots=-1"], "--shots is -1"),
        ({}, ["--harness", "absent.yaml"], "absent.yaml does not exist"),
        ({}, ["--harness", "a,"], "an empty name"),
        ({"test_split": "other"}, [], "cannot load"),
        ({"generation_kwargs": {"max_gen_toks": MAX_LEN}}, [], "lower generation_kwargs"),
        ({"output_type": "loglikelihood", "doc_to_target": "text"}, [], "can score 1 to 64"),
    ],
)
def test_bad_input_is_named(command, run, tmp_path, changes, options, message):
    file = task_files(tmp_path, ["write"], **changes)
    assert message in command("eval", run, "--harness", file, *options, status=2).err
