"""What a user's recipe can have, from public names alone."""

import dataclasses
import json
import re
import shutil
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pydantic
import pytest

import jaxtrain

ROOT = Path(__file__).parents[2]
RUN = Path("run")
OWN = ["recipe=mine:make", "train={log_every: 1, tensorboard: false}"]
ROWS = [{"x": x, "y": 3 * x} for x in np.linspace(-1, 1, 30, dtype="float32")]


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    """The module `mine`, in a folder with a tiny pretrained model and some data."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format_1_lora", tmp_path / "copy"))
    shutil.rmtree(RUN)
    monkeypatch.setitem(sys.modules, "mine", types.ModuleType("mine"))
    return sys.modules["mine"]


def squared_error(model, batch, key):
    return (model["w"] * batch["x"] - batch["y"]) ** 2


def line(**fields):
    usual = {"tasks": {"line": ROWS}, "val_tasks": {"line": ROWS[:8]}} | fields
    return jaxtrain.Recipe(lambda key: {"w": jax.numpy.zeros(())}, squared_error, **usual)


def test_the_guides_recipe_tunes_a_pretrained_model_and_serves_every_command(command, logged, mine):
    guide = (ROOT / "docs/guides/own-recipe.md").read_text("utf-8")
    [program] = [b for b in re.findall(r"(?ms)^```python\n(.*?)^```", guide) if "prepare(" in b]
    assert len(program.splitlines()) < 60
    exec(program, vars(mine))
    keys = [
        "recipe=mine:instructed",
        "--data",
        "sums.jsonl",
        "model.pretrained=base",
        "run_dir=run",
    ]
    keys += [
        "recipe_args.instruction=Add",
        "model={lora: {rank: 2}, max_len: 64}",
        "data={batch_size: 4, pack: false, seq_len: 40}",
    ]
    command(
        *keys, *OWN[1:], "train={steps: 2, exact_match: 2}", "samples={count: 1, max_new_tokens: 2}"
    )
    assert "Add" in (RUN / "samples/step_00000002.txt").read_text()
    assert list(logged(RUN, "val/exact_match")) == [2]
    command("eval", RUN, "--data", "sums.jsonl", "--predictions", "answers.jsonl")
    answers, asked = (Path(f).read_text().splitlines() for f in ("answers.jsonl", "sums.jsonl"))
    assert [json.loads(a)["answer"] for a in answers] == [
        json.loads(a)["completion"] for a in asked
    ]
    assert "adapter of" in command("export", RUN, "--adapter", "--out", "adapter").out
    refusal = command("run_dir=run", "train.steps=3", "recipe_args.instruction=Sum", status=2).err
    assert "recipe_args.instruction: Add -> Sum" in refusal


def test_settings_are_checked_and_a_run_keeps_their_defaults(command, mine):
    def recipe_with(default):
        class Mine(jaxtrain.Settings):
            rate: float = pydantic.Field(default, gt=0)

        def make(config, settings: Mine):
            seen.append(settings.rate)
            return line()

        return make

    seen, mine.make = [], recipe_with(0.5)
    assert "recipe_args.rate is -1" in command(*OWN, "recipe_args.rate=-1", status=2).err
    assert "Did you mean rate?" in command(*OWN, "recipe_args.rat=1", status=2).err
    command(*OWN, "run_dir=run", "train.steps=1")
    mine.make = recipe_with(0.25)
    command(*OWN, "run_dir=run", "train.steps=2")
    assert seen == [0.5, 0.5]


def test_a_step_fn_gets_the_configs_accumulation_or_refuses_it(command, logged, mine):
    def step_fn(state, batch, accumulation):
        state, metrics = jaxtrain.train_step(
            state, batch, loss_fn=squared_error, accumulation=accumulation
        )
        return state, metrics | {"microbatches": accumulation}

    keys = [*OWN, "train={steps: 3, accumulation: 2}", "optimizer.lr=0.1"]
    mine.make = lambda config: line()
    command(*keys, "run_dir=usual")
    mine.make = lambda config: line(step_fn=step_fn)
    command(*keys, "run_dir=run")
    assert logged(RUN, "train/microbatches") == {1: 2, 2: 2, 3: 2}
    assert logged(RUN, "train/loss") == pytest.approx(logged(Path("usual"), "train/loss"))
    results = json.loads(command("eval", RUN, "--json").out)
    assert results["val/loss"] == pytest.approx(logged(RUN, "val/loss")[3])
    assert float(jaxtrain.load(RUN)["w"]) == pytest.approx(float(jaxtrain.load("usual")["w"]))
    mine.make = lambda config: line(step_fn=lambda state, batch: step_fn(state, batch, 1))
    assert "train.accumulation cannot reach" in command(*keys, "run_dir=other", status=2).err


def test_a_data_loader_trains_resumes_and_is_inspected(command, logged, mine):
    data = pytest.importorskip("torch.utils.data")
    mine.make = lambda config: line(
        tasks=data.DataLoader(ROWS, 5), val_tasks=data.DataLoader(ROWS[:7], 5)
    )
    keys = [*OWN, "optimizer={lr: 0.1, schedule: constant}"]
    command(*keys, "run_dir=whole", "train.epochs=2")
    command(*keys, "run_dir=run", "train.steps=4")
    assert (
        "data.workers has no effect"
        in command(*keys, "run_dir=run", "train.steps=12", "data.workers=1").err
    )
    assert logged(RUN, "train/loss") == logged(Path("whole"), "train/loss")
    weight, x = float(jaxtrain.load(RUN)["w"]), np.array([row["x"] for row in ROWS[:7]])
    results = json.loads(command("eval", RUN, "--json").out)
    assert results["val/loss"] == pytest.approx(np.mean(((weight - 3) * x) ** 2), rel=1e-5)
    assert "12 steps of 5 rows" in command("inspect", RUN).out


def test_the_key_of_a_batch_fn_depends_on_the_seed_and_the_step_alone(command, mine):
    def draws(*runs):
        found = []

        def batch_fn(state, batch, key):
            found.append(float(jax.random.uniform(key)))
            return batch

        mine.make = lambda config: line(val_tasks=None, batch_fn=batch_fn)
        for keys in runs:
            command(*OWN, *keys)
        return found

    whole = draws(["run_dir=a", "train.steps=4"])
    assert len(set(whole)) == 4
    assert draws(["run_dir=b", "train.steps=2"], ["run_dir=b", "train.steps=4"]) == whole
    assert set(draws(["run_dir=c", "train.steps=4", "seed=1"])).isdisjoint(whole)


def config_for(path, **keys):
    data = {"tasks": {"t": {"path": path}}, "val_fraction": 0, "batch_size": 1, "pack": False}
    return jaxtrain.Config.model_validate({"data": data, "tokenizer": {"kind": "byte"}} | keys)


@pytest.mark.parametrize("as_chat", [False, True])
def test_an_edited_encode_is_not_served_from_the_cache_and_prompts_go_through_it(as_chat):
    Path("one.jsonl").write_text('{"prompt": "2+2", "completion": "4"}')
    fingerprints = set()
    for word in ("Q", "Question"):

        def encode(record, word=word):
            question, answer = record.last_exchange
            if as_chat:
                return jaxtrain.Record(
                    "chat", [("system", word), ("user", question), ("assistant", answer)]
                )
            return jaxtrain.Record("pieces", [(f"{word}: {question} = ", False), (answer, True)])

        data = jaxtrain.prepare(config_for("one.jsonl"), encode)
        row, decode = data.tasks["t"][0], data.tokenizer.decode
        asked = row["inputs"][: row["mask"].argmax() + 1].tolist()
        chat = f"System:\n{word}\nUser:\n2+2\nAssistant:\n"
        assert decode(asked) == (chat if as_chat else f"{word}: 2+2 = ")
        assert decode(row["targets"][row["mask"]]) == "4<|endoftext|>"
        assert data.prompt("2+2").ids == asked
        fingerprints.add(
            jaxtrain.text_recipe(data, squared_error).fingerprints["data.tasks.t.path"]
        )
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("path", "encode", "message"),
    [
        ("sums.jsonl", lambda record: 1 / 0, "sums.jsonl line 1: encode failed: ZeroDivisionError"),
        ("sums.jsonl", lambda record: "text", "line 1: encode failed: it gave a str"),
        ("base/a.txt", lambda record: record, "this recipe takes records"),
    ],
)
def test_a_mistake_in_encode_names_its_record(path, encode, message):
    Path("base/a.txt").write_text("Some text.")
    with pytest.raises(jaxtrain.DataError, match=message):
        jaxtrain.prepare(config_for(path), encode)


def test_an_export_refuses_blocks_that_its_family_lacks(command, mine):
    from jaxtrain.models.block_parts import BlockParts

    def make(config):
        recipe = jaxtrain.lm_recipe(config)
        shape = jax.eval_shape(recipe.init_model, jax.random.key(0)).config
        parts = [BlockParts(norm_place="after")] * shape.num_layers
        return dataclasses.replace(
            recipe, init_model=lambda key: jaxtrain.Transformer(shape, key, parts)
        )

    mine.make = make
    keys = ["--data", "sums.jsonl", "model={d_model: 8, num_layers: 1}", "data.pack=false"]
    command(*OWN, *keys, "run_dir=run", "train.steps=1", "samples.every=0", "data.seq_len=16")
    assert "does not compute what" in command("export", RUN, "--out", "out", status=2).err
