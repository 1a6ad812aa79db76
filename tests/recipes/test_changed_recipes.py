"""A built-in recipe with a part replaced keeps all the rest, and LoRA serves any recipe."""

import dataclasses
import json
import shutil
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain

ROOT = Path(__file__).parents[2]
PINNED = json.loads((ROOT / "tests/fixtures/pinned.json").read_text())["curves"]
RUN = Path("run")


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    """The module `mine`, in a folder with a tiny pretrained model and some data."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/curves", tmp_path / "copy"))
    monkeypatch.setitem(sys.modules, "mine", types.ModuleType("mine"))
    return sys.modules["mine"]


def figure(command, *arguments):
    return json.loads(command("eval", *arguments, "--json").out)["val/loss"]


def test_the_z_loss_example_keeps_pretrained_weights_lora_and_every_command(command, logged):
    keys = ["recipe=examples.z_loss:make", "recipe_args.weight=0.01", "train.steps=2"]
    samples = "samples={every: 2, count: 1, max_new_tokens: 2}"
    assert "frozen" in command(*PINNED["lora"]["arguments"], *keys, samples).err
    model = jaxtrain.load(RUN)
    np.testing.assert_array_equal(model.embed_tokens[...], jaxtrain.load("base").embed_tokens[...])
    assert np.abs(model.blocks[0].q.lora_b[...]).max() > 0
    assert list(RUN.glob("samples/*.txt"))
    assert figure(command, RUN) == pytest.approx(logged(RUN, "val/loss")[2], rel=1e-4)
    assert "[[" in command("inspect", "run_dir=run").out

    shutil.rmtree("base")
    Path("chats.jsonl").unlink()
    assert "llama" in command("export", RUN, "--out", "tuned").out
    Path("line.txt").write_text("the cat sat")
    ids = np.array([jaxtrain.Tokenizer.from_file(RUN).encode("the cat sat")])
    logits = np.asarray(model(ids[:, :-1]))
    np.testing.assert_allclose(jaxtrain.load("tuned")(ids[:, :-1]), logits, atol=1e-5)
    with_z, without = (figure(command, s, "--data", "line.txt") for s in (RUN, "tuned"))
    log_z = np.log(np.exp(logits).sum(-1))
    assert with_z - without == pytest.approx(0.01 * np.mean(log_z**2), rel=1e-3)
    greedy = ["--prompt", "1 + 2", "--temperature", 0, "--max-new-tokens", 3]
    assert command("generate", RUN, *greedy).out == command("generate", "tuned", *greedy).out


def test_a_replaced_sampler_or_model_is_not_passed_over(command, mine):
    class Mine(jaxtrain.Transformer):
        pass

    def make(config):
        base = jaxtrain.lm_recipe(config)
        shape = nnx.eval_shape(lambda: base.init_model(jax.random.key(0))).config
        return dataclasses.replace(
            base,
            init_model=lambda key: Mine(shape, key),
            sample_fn=lambda model, prompts, key: [type(model).__name__],
        )

    mine.make = make
    command(*PINNED["text"]["arguments"], "recipe=mine:make", "train.steps=1")
    assert command("generate", RUN, "--prompt", "a").out == "Mine\n"
    assert "--prompt" in command("generate", RUN, status=2).err
    assert "is a Mine" in command("export", RUN, "--out", "out", status=2).err
    assert not Path("out").exists()


@pytest.mark.usefixtures("rules_of_format_2")
def test_a_wrapped_diffusion_recipe_is_the_built_in_one_and_takes_lora(command, logged, mine):
    mine.make = lambda config: jaxtrain.diffusion_recipe(config)
    arguments = [*PINNED["diffusion"]["arguments"], "recipe=mine:make", "train.steps=4"]
    command(*arguments)
    pinned = PINNED["diffusion"]["losses"]["val/loss"]["4"]
    assert logged(RUN, "val/loss")[4] == pytest.approx(pinned, rel=1e-4)
    command(
        *arguments, "run_dir=next", "model={pretrained: run/checkpoints/latest, lora: {rank: 1}}"
    )
    base, tuned = jaxtrain.load(RUN, ema=False), jaxtrain.load("next")
    old, new = (model.blocks[0].block.q for model in (base, tuned))
    np.testing.assert_array_equal(new.kernel[...], old.kernel[...])
    assert np.abs(new.lora_b[...]).max() > 0
    refusal = command("export", "next", "--adapter", "--out", "out", status=2).err
    assert "no export_adapter_fn" in refusal


def line_recipe(init_model, **fields):
    rows = [{"x": np.float32([x, 1])} for x in np.linspace(-1, 1, 16)]

    def loss_fn(model, batch, key):
        return (model(batch["x"])[:, 0] - 3 * batch["x"][:, 0]) ** 2

    return lambda config: jaxtrain.Recipe(init_model, loss_fn, {"line": rows}, **fields)


def two_layers(key):
    rngs = nnx.Rngs(key)
    return nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))


OWN = ["recipe=mine:make", "run_dir=run", "train={steps: 2, tensorboard: false}"]


def test_lora_on_a_users_model_trains_the_adapters_and_what_the_recipe_names(command, mine):
    mine.make = line_recipe(two_layers)
    command(*OWN, "run_dir=first")
    mine.make = line_recipe(two_layers, trainable="layers/1/bias")
    said = command(*OWN, "model={pretrained: first, lora: {rank: 1}}").err
    assert "12 parameters, and 16 frozen" in said
    before, after = jaxtrain.load("first"), jaxtrain.load(RUN)
    for old, new in zip(before.layers, after.layers, strict=True):
        np.testing.assert_array_equal(new.kernel[...], old.kernel[...])
        assert np.abs(new.lora_b[...]).max() > 0
    assert after.layers[1].bias[...] != before.layers[1].bias[...]

    # A run that starts from that one gets the adapters merged in.
    command(*OWN, "run_dir=third", "model.pretrained=run", "optimizer.lr=0")
    x = np.float32([[0.5, 1]])
    np.testing.assert_allclose(jaxtrain.load("third")(x), after(x), rtol=1e-5)


def test_weights_that_a_pretrained_fn_leaves_keep_their_initial_values(command, mine):
    def first_kernel_of_ones(state, source):
        def fill(leaf):
            return jax.device_put(np.ones((2, 4), "f"), leaf.sharding) if leaf.size == 8 else leaf

        return state.replace(frozen=jax.tree.map(fill, state.frozen))

    mine.make = line_recipe(two_layers, trainable="*/bias", pretrained_fn=first_kernel_of_ones)
    command(*OWN, "run_dir=drawn")
    command(*OWN, "model.pretrained=drawn")
    drawn, given = jaxtrain.load("drawn").layers, jaxtrain.load(RUN).layers
    np.testing.assert_array_equal(given[0].kernel[...], 1)
    np.testing.assert_array_equal(given[1].kernel[...], drawn[1].kernel[...])


def test_lora_is_refused_where_there_is_no_linear_layer(command, mine):
    mine.make = line_recipe(lambda key: {"w": jax.random.normal(key, (2, 1))})
    assert "model.lora" in command(*OWN, "model.lora={}", status=2).err


def test_a_run_that_recorded_lora_but_trained_every_weight_still_opens(command, mine):
    mine.make = line_recipe(two_layers)
    command(*OWN)
    (RUN / "run-record.json").unlink()  # Such a run is older than that file.
    stored = RUN / "config.yaml"
    stored.write_text(stored.read_text().replace("lora: null", "lora: {rank: 1}"))
    assert "without adapters" in command("run_dir=run", "train.steps=3").err
    assert not hasattr(jaxtrain.load(RUN).layers[0], "lora_a")


@pytest.mark.parametrize(
    ("key", "message"), [("recipe=gpt", "module:function"), ("recipe_args.a=1", "lm takes none")]
)
def test_a_wrong_recipe_is_named(command, key, message):
    assert message in command(key, status=2).err
