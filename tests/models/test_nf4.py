"""Frozen layers at 4 bits, against bitsandbytes."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.models import nf4
from jaxtrain.models.weights import packed_shapes
from tests.families import save_random

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 12))


@settings(max_examples=15)
@given(st.integers(0, 99), st.sampled_from([(64, 48), (10, 13), (3, 5)]), st.integers(-20, 20))
def test_the_values_are_those_of_bitsandbytes(seed, shape, exponent):
    torch = pytest.importorskip("torch")
    functional = pytest.importorskip("bitsandbytes.functional")
    kernel = (np.random.default_rng(seed).normal(size=shape) * 2.0**exponent).astype("f")
    kernel[:, 1] = 0
    packed = functional.quantize_4bit(torch.tensor(kernel.T.copy()), blocksize=64, quant_type="nf4")
    np.testing.assert_array_equal(nf4.rounded(kernel).T, functional.dequantize_4bit(*packed))
    np.testing.assert_array_equal(nf4.rounded(nf4.rounded(kernel)), nf4.rounded(kernel))


def test_a_product_has_the_unpacked_gradient_and_keeps_no_wide_matrix():
    rng = np.random.default_rng(0)
    x, kernel, d_out = (rng.normal(size=s).astype("f") for s in ((5, 40), (40, 24), (5, 24)))
    packed = nf4.quantize(kernel)
    out, backward = jax.vjp(lambda x: nf4.linear(kernel.shape, x, *packed), x)
    np.testing.assert_allclose(out, x @ nf4.rounded(kernel), atol=1e-4)
    np.testing.assert_allclose(backward(d_out)[0], d_out @ nf4.rounded(kernel).T, atol=1e-4)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(backward)) == kernel.size * 4.5 / 8


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its weights are what bfloat16 holds, as those of published models are."""
    transformers = pytest.importorskip("transformers")
    folder = save_random(tmp_path_factory.mktemp("base"), "mistral")
    transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    return folder


def in_4_bits(folder, **options):
    pytest.importorskip("bitsandbytes")
    import transformers

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **options
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype="float32", device_map="cpu"
    )


def their_logits(model):
    import torch

    # In eval mode, a CPU with bfloat16 would take another kernel, which rounds to that.
    return model.train()(torch.tensor(TOKENS)).logits.detach().numpy()


@pytest.fixture
def train(command, tmp_path):
    (tmp_path / "a.txt").write_text("One fish, two fish. " * 40)

    def run(source, *settings, name="run", status=0):
        quiet = "train={steps: 2, tensorboard: false, log_every: 1}", "samples.every=0"
        data = "data={seq_len: 8, batch_size: 4, val_fraction: 0}", "--data", tmp_path / "a.txt"
        where = f"model.pretrained={source}", f"run_dir={tmp_path / name}"
        rate = "optimizer={lr: 0.01, schedule: constant}"
        return command(*where, *quiet, *data, rate, *settings, status=status)

    return run


def test_a_sharded_run_resumes_and_both_exports_reproduce_it(
    command, train, logged, base, tmp_path
):
    peft, run = pytest.importorskip("peft"), tmp_path / "run"
    import transformers

    keys = ["model={frozen_dtype: nf4, lora: {rank: 2, dropout: 0.1}}", "train.steps=3"]
    said = train(base, *keys, name="whole").err
    plain = jaxtrain.load(base)
    assert f"and {sum(x.size for x in jax.tree.leaves(plain)):,} frozen" in said
    train(base, *keys, "mesh={data: 1, fsdp: 4}", "train.steps=2")
    train(base, *keys, "mesh={data: 1, fsdp: 4}")
    assert logged(run, "train/loss") == pytest.approx(
        logged(tmp_path / "whole", "train/loss"), 1e-4
    )
    assert len(list(run.glob("checkpoints/frozen-*"))) == 1

    model = jaxtrain.load(run)
    assert len(packed_shapes(model)) == 14 and model.blocks[0].up.kernel.dtype == jnp.uint8
    command("export", run, "--out", tmp_path / "all")
    assert "in 4 bits" in command("export", run, "--out", tmp_path / "lora", "--adapter").out
    adapted = peft.PeftModel.from_pretrained(in_4_bits(base), tmp_path / "lora")
    for layer in adapted.modules():
        if hasattr(layer, "lora_dropout"):
            layer.lora_dropout.default.p = 0
    for found in (
        their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "all")),
        their_logits(adapted),
        jaxtrain.load(tmp_path / "lora")(TOKENS),
    ):
        np.testing.assert_allclose(found, model(TOKENS), atol=1e-4)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_checkpoint_of_bitsandbytes_opens_as_it_is(command, train, base, tmp_path, is_nested):
    skipped = ["lm_head", "model.layers.1.mlp.down_proj"]
    theirs = in_4_bits(base, bnb_4bit_use_double_quant=is_nested, llm_int8_skip_modules=skipped)
    theirs.save_pretrained(folder := tmp_path / "small")
    (folder / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes())
    model = jaxtrain.load(folder)
    assert len(packed_shapes(model)) == 13
    np.testing.assert_allclose(model(TOKENS), their_logits(theirs), atol=1e-4)
    if is_nested:
        train(folder, "model.lora={}", "optimizer.lr=0")
        tuned = jaxtrain.load(tmp_path / "run")
        assert packed_shapes(tuned) == packed_shapes(model)
        np.testing.assert_allclose(tuned(TOKENS), model(TOKENS), atol=1e-5)
        command("export", tmp_path / "run", "--out", tmp_path / "lora", "--adapter")
    else:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"]["bnb_4bit_quant_type"] = "fp4"
        (folder / "config.json").write_text(json.dumps(config))
        assert "it reads bitsandbytes' NF4" in train(folder, status=2).err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{frozen_dtype: nf4}", "Set model.lora or model.freeze"),
        ("{frozen_dtype: nf4, lora: {}, keep_wide: [mlp]}", "'mlp', which matches no layer"),
        ("{lora: {}, keep_wide: [blocks/0/q]}", "is for model.frozen_dtype=nf4"),
    ],
)
def test_keys_that_would_pack_nothing_are_refused(train, base, keys, message):
    assert re.search(message, train(base, f"model={keys}", status=2).err)
