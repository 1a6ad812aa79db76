import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.config.sources import resolve
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import prepare_tasks
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.pretrained.tokenizer_files import tokenizer_in

MULTITASK = Path(__file__).parents[2] / "configs/multitask.yaml"
# A tab sorts first, so the character tokenizer gives it the id 0.
PAIRS = {"a": "x\ty", "ab": "yy", "b": "z", "ba": "xzx"}
TEXT = "the cat sat on the mat. " * 10


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multitask")
    rows = [{"q": q, "a": a, "task": "a/b" if "a" in q[0] else "[red]x"} for q, a in PAIRS.items()]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows * 8)))
    (folder / "val.json").write_text(json.dumps(rows))
    (folder / "cat.txt").write_text(TEXT)
    pairs = {
        "path": str(folder / "pairs.jsonl"),
        "val_path": str(folder / "val.json"),
        "fields": {"prompt": "q", "completion": "a"},
        "task_field": "task",
        "task_weights": {"a/b": {0: 1, 40: 2}},
    }
    cat = {"path": str(folder / "cat.txt"), "weight": {0: 2, 40: 1}}
    settings = {
        "run_dir": str(folder / "run"),
        "data": {"tasks": {"pairs": pairs, "cat": cat}, "batch_size": 4, "seq_len": 16},
        "tokenizer": {"kind": "char"},
        "model": {"d_model": 32, "num_heads": 2, "num_layers": 1, "dropout": 0.02},
        "optimizer": {"lr": 1e-2},
        "train": {"steps": 120, "log_every": 20, "eval_every": 20, "exact_match": 9},
        "checkpoint": {
            "every": 20,
            "keep_last": 9,
            "monitor": "val/exact_match/a/b",
            "mode": "max",
        },
        "samples": {"every": 120, "temperature": 0, "max_new_tokens": 8},
    }
    settings["train"]["tensorboard"] = False
    (folder / "config.yaml").write_text(json.dumps(settings))
    return folder / "config.yaml"


@pytest.fixture(scope="module")
def run(command, config):
    command("--config", config)
    return config.parent / "run"


def test_each_task_learns_in_the_mixture_that_was_asked_for(run, logged):
    for task, rows in {"a/b": (20, 40), "[red]x": (20, 20), "cat": (40, 20)}.items():
        drawn = list(logged(run, f"train/examples/{task}").values())
        assert drawn == [rows[0]] * 2 + [rows[1]] * 4
        losses = logged(run, f"val/loss/{task}")
        assert losses[120] < losses[20] / 2
    assert logged(run, "val/tokens/a/b")[120] == len("x\ty") + len("yy") + 2
    assert logged(run, "val/token_accuracy/a/b")[120] == logged(run, "val/exact_match")[120] == 1
    assert not logged(run, "train/token_accuracy")


def test_a_resume_before_the_weights_change_is_bit_identical(
    command, config, run, logged, tmp_path
):
    copy = shutil.copytree(run, tmp_path / "copy")
    for step in range(40, 121, 20):
        shutil.rmtree(copy / "checkpoints" / str(step))
    (copy / "samples/step_00000120.txt").unlink()
    assert "data.pack" in command(f"run_dir={copy}", "data.pack=false", status=2).err
    command("--config", config, f"run_dir={copy}")
    for key in ("train/loss", "val/loss", "train/loss/a/b", "train/tokens/cat", "val/exact_match"):
        assert logged(copy, key) == logged(run, key) != {}
    assert "a\nx\ty\n" in (copy / "samples/step_00000120.txt").read_text()


def test_a_model_overfitted_on_four_pairs_answers_with_id_0_and_then_stops(command, run):
    assert tokenizer_in(run).encode("\t") == [0]
    assert command("generate", run, "--prompt", "a").out == "a\nx\ty\n"


def test_exact_match_wants_the_whole_answer_and_nothing_more(command, run, tmp_path):
    answers = {"xzx": True, "xzx ": True, "xz": False, "xzxx": False, "z": False}
    rows = [{"q": "ba", "a": answer} for answer in answers]
    (data := tmp_path / "test.json").write_text(json.dumps(rows))
    command("eval", run, "--data", data, "--task", "pairs", "--predictions", tmp_path / "out")
    assert [line["exact_match"] for line in lines_of(tmp_path / "out")] == list(answers.values())


def lines_of(file):
    return list(map(json.loads, file.read_text().splitlines()))


def test_eval_answers_all_in_order_and_keeps_each_records_fields(command, run, tmp_path):
    asked = np.random.default_rng(0).choice(list(PAIRS), 230).tolist()
    rows = [{"id": n, "source": "s", "q": q, "a": PAIRS[q]} for n, q in enumerate(asked)]
    rows[3]["a"], rows[4]["a"] = ["zz", PAIRS[asked[3]]], None
    (data := tmp_path / "test.json").write_text(json.dumps(rows))
    asks = "eval", run, "--data", data, "--task", "pairs", "--json"
    results = json.loads(command(*asks, "--predictions", tmp_path / "out").out)
    lines = lines_of(tmp_path / "out")
    assert [(one["id"], one["record.source"]) for one in lines] == [(n, "s") for n in range(230)]
    assert [one["prediction"] for one in lines] == [PAIRS[q] for q in asked]
    assert [one["references"] for one in lines[3:5]] == [rows[3]["a"], []]
    assert (results["val/answered"], results["val/cut"], results["val/exact_match"]) == (230, 0, 1)
    scored = [row["a"][0] if row is rows[3] else row["a"] for row in rows if row["a"]]
    assert results["val/tokens"] == sum(len(answer) + 1 for answer in scored)
    assert "has no 'a'" in command(*asks, status=2).err


def test_an_answer_is_cut_by_the_setting_alone_and_is_marked(command, run, tmp_path):
    (data := tmp_path / "test.csv").write_text("q,a\nba,xz\nb,z\n")
    asks = "eval", run, "--data", data, "--task", "pairs", "--json"
    done = command(*asks, "--predictions", tmp_path / "out", "samples.max_new_tokens=2")
    found = [(one["prediction"], one["cut"]) for one in lines_of(tmp_path / "out")]
    assert found == [("xz", True), ("z", False)] and "1 of 2 answers" in done.err
    assert json.loads(done.out)["val/exact_match"] == 0.5
    assert json.loads(command(*asks, "--limit", 1).out)["val/answered"] == 1
    assert "optimizer.lr has no bearing" in command(*asks, "optimizer.lr=1", status=2).err


SCORERS = """
def long_enough(predictions, references, least):
    assert references == [[], []]
    return [len(text) >= int(n) for text, n in zip(predictions, least)]
def letters(predictions, references, **columns):
    return sum(map(len, predictions))
def too_few(predictions, references):
    return [1]
"""


def test_the_users_scores_get_the_columns_of_records_with_no_answer(
    command, run, tmp_path, monkeypatch
):
    (tmp_path / "own_scores.py").write_text(SCORERS)
    (tmp_path / "test.csv").write_text("q,least\nba,3\nb,2\n")
    monkeypatch.chdir(tmp_path)
    asks = "eval", run, "--data", "test.csv", "--task", "pairs", "--json", "--score"
    results = json.loads(command(*asks, "own_scores:long_enough", "own_scores:letters").out)
    assert (results["val/long_enough"], results["val/letters/test"]) == (0.5, 4)
    assert "val/loss" not in results and "val/exact_match" not in results
    assert "too_few gave [1] for 2" in command(*asks, "own_scores:too_few", status=2).err
    assert "Did you mean" in command(*asks, "blue", status=2).err


def test_a_tasks_score_is_logged_in_training_and_can_be_monitored(
    command, config, logged, tmp_path
):
    jiwer = pytest.importorskip("jiwer")
    keys = "data.tasks.pairs.scores=[cer]", "train={steps: 20, exact_match: 0}"
    command(
        "--config",
        config,
        f"run_dir={tmp_path}/r",
        *keys,
        "checkpoint={monitor: val/cer, mode: null}",
    )
    command("eval", tmp_path / "r", "--predictions", tmp_path / "out")
    true, written = zip(
        *((x["answer"], x["prediction"]) for x in lines_of(tmp_path / "out")), strict=True
    )
    expected = jiwer.cer(list(true), list(written))
    assert expected > 0 and logged(tmp_path / "r", "val/cer")[20] == pytest.approx(expected)
    assert logged(tmp_path / "r", "val/answered/a/b") == {20: 2}


def test_eval_gives_exact_match_on_request(command, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    stored = (copy / "config.yaml").read_text()
    (copy / "config.yaml").write_text(stored.replace("exact_match: 9", "exact_match: 0"))
    (tmp_path / "new.csv").write_text("q,a\nab,yy\nb,y\n")
    arguments = "eval", copy, "--data", tmp_path / "new.csv", "--task", "pairs", "--json"
    assert "val/exact_match" not in json.loads(command(*arguments).out)
    results = json.loads(command(*arguments, "--exact-match").out)
    assert (results["val/exact_match/new"], results["val/tokens"]) == (0.5, 5)


def test_eval_reads_a_tasks_own_file_as_that_task_and_warns_of_others(command, config, run):
    own, other = config.parent / "val.json", config.parent / "other.jsonl"
    arguments = "eval", run, "--exact-match", 0, "--data"
    assert command(*arguments, own).out == command(*arguments, own, "--task", "pairs").out
    other.write_text('{"text": "a cat"}')
    assert "pass --task pairs" in command(*arguments, other).err


def test_a_records_loss_is_the_same_packed_and_alone(config, run):
    model, tokenizer = jaxtrain.load(run), tokenizer_in(run)
    # Wrong answers, whose loss is far from 0 and moves with any change of context.
    keys = {"path": str(config.parent / "val.json"), "fields": {"prompt": "a", "completion": "q"}}
    specs = [TaskSpec(str(pack), pack=pack, **keys) for pack in (True, False)]
    packed, alone = (
        prepare_tasks([spec], tokenizer, seq_len=32, val_fraction=0, seed=0).train[spec.name]
        for spec in specs
    )
    assert (len(packed), len(alone)) == (1, 4)
    batch = packed.take(np.zeros(4, int))
    batch["mask"] &= batch["segment_ids"] == np.arange(1, 5)[:, None]
    losses = jax.jit(lambda batch: language_model_loss(model, batch, None).total)
    np.testing.assert_allclose(losses(batch), losses(alone.take(np.arange(4))), rtol=1e-5)


@pytest.mark.parametrize("prompt", ["Hi there", "Answer: ", ""])
def test_a_prompt_to_generate_from_has_the_tokens_that_were_trained_on(tmp_path, prompt):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "hi"}]
    for record in [{"prompt": prompt, "completion": "hi"}, {"messages": turns}][: 1 + bool(prompt)]:
        (tmp_path / "a.json").write_text(json.dumps(record))
        data = {"tasks": {"a": {"path": str(tmp_path / "a.json")}}, "batch_size": 1}
        recipe = jaxtrain.lm_recipe(resolve({"data": data, "tokenizer": {"kind": "byte"}}))
        row = recipe.tasks["a"][0]
        ids = jaxtrain.encode_prompt(byte_tokenizer(), prompt, recipe.config.samples.format)
        assert ids == row["inputs"][: row["mask"].argmax() + 1].tolist()


def test_inspect_foretells_the_run_and_writes_nothing(command, config, run, logged, tmp_path):
    arguments = "inspect", "--config", config, f"run_dir={tmp_path / 'none'}"
    tasks = json.loads(command(*arguments, "--json").out)["tasks"]
    targets = sum(logged(run, "train/tokens").values())
    for name, task in tasks.items():
        rows = sum(logged(run, f"train/examples/{name}").values())
        assert (task["row_share"], task["passes"]) == (rows / 480, rows / task["rows"])
        share = sum(logged(run, f"train/tokens/{name}").values()) / targets
        assert task["target_share"] == pytest.approx(share, abs=0.01)
    assert tasks["[red]x"]["lengths"] == {"min": 4, "median": 4, "p95": 7, "max": 7}
    text = command(*arguments).out
    assert "\n[red]x\n" in text and "b\\n[[z<|endoftext|>]]" in text
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.tasks.pairs.task_weights={a/c: 1}", "Did you mean a/b?"),
        ("data.tasks.cat.task_field=task", "are for records"),
        ("data.batch_size=64", "Set data.pack=false"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(
    command, config, tmp_path, override, message
):
    arguments = "inspect", "--config", config, f"run_dir={tmp_path}", override
    assert message in command(*arguments, status=2).err


def test_the_multitask_config_needs_no_download_and_packs_tightly(command, tmp_path):
    out = command("inspect", "--config", MULTITASK, f"run_dir={tmp_path}", "--json").out
    tasks = json.loads(out)["tasks"]
    assert [task["row_share"] for task in tasks.values()] == [0.25, 0.375, 0.375]
    assert all(task["packing_efficiency"] >= 0.9 for task in tasks.values())
