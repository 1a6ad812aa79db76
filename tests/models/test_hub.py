"""Weights in and out, against tiny random models that `transformers` builds."""

import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain.core.model_def import named_leaves
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.lora import ADAPTERS, add_lora
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.models.weights import fill_state, merged_weights, shapes_in
from jaxtrain.pretrained import families
from jaxtrain.pretrained.families import Architecture
from jaxtrain.pretrained.weights import read_model, write_model
from tests.families import MODELS

TOKENS = np.random.default_rng(0).integers(0, 64, (4, 24))
LLAMA = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 16,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 2.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
}
FAMILIES = {
    "gpt2": (
        "gpt2",
        {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32},
    ),
    "llama": (
        "llama",
        {**LLAMA, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3": ("llama", {**LLAMA, "rope_parameters": LLAMA3}),
    "linear": ("llama", {**LLAMA, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "qwen2": ("qwen2", {**LLAMA, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {**LLAMA, "head_dim": 16}),
}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def save_random(transformers, name, folder, dtype="float32", **options):
    import torch

    torch.manual_seed(0)
    family, settings = FAMILIES[name]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    for parameter in model.parameters():  # Biases and norms too, or a mix-up would not show.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **options)


def their_logits(transformers, folder):
    import torch

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model(torch.tensor(TOKENS)).logits.detach().numpy()


Weights = collections.namedtuple("Weights", "shape read")


def read_folder(folder):
    source = jaxtrain.open_source(folder)
    return Weights(source.architecture.shape, read_model(source))


def write_folder(folder, weights, dtype):
    write_model(folder, Architecture(weights.shape), weights.read, dtype)
    return json.loads((folder / "config.json").read_text())["model_type"]


def weights_of(model):
    return Weights(model.config, merged_weights(model))


def parameter_shapes(shape):
    return shapes_in(Architecture(shape).bare_model())


def state_of(weights, mesh=None, lora=False):
    def create():
        model = Transformer(weights.shape, jax.random.key(0))
        if lora:
            add_lora(model, jax.random.key(1), rank=4, targets=["q", "v", "blocks/1/down"])
        return jaxtrain.TrainState.create(
            model, optax.adam(0.01), trainable=ADAPTERS if lora else None
        )

    return fill_state(jaxtrain.create_sharded(create, mesh or jaxtrain.make_mesh(1)), weights.read)


def logits(state):
    return np.asarray(jax.jit(lambda state: state.model(TOKENS))(state))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_agree_on_import_and_after_export(transformers, tmp_path, monkeypatch, name):
    # One family each is stored in shards, and in bfloat16.
    shard, dtype = (
        "20KB" if name == "qwen2" else "1GB",
        "bfloat16" if name == "llama" else "float32",
    )
    save_random(transformers, name, tmp_path / "in", dtype, max_shard_size=shard)
    expected = their_logits(transformers, tmp_path / "in")
    state = state_of(read_folder(tmp_path / "in"))
    np.testing.assert_allclose(logits(state), expected, atol=1e-4)

    if name == "gpt2":
        monkeypatch.setattr("jaxtrain.pretrained.weights.SHARD_BYTES", 40_000)
    assert write_folder(tmp_path, weights_of(state.model), "float32") == FAMILIES[name][0]
    assert (tmp_path / "model.safetensors").exists() == (name != "gpt2")
    np.testing.assert_allclose(their_logits(transformers, tmp_path), expected, atol=1e-4)


def test_pretrained_weights_lora_and_fsdp_work_together_and_export_merged(transformers, tmp_path):
    save_random(transformers, "qwen2", tmp_path / "in")
    weights = read_folder(tmp_path / "in")
    batch = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "mask": TOKENS[:, 1:] >= 0}
    losses = {}
    for fsdp in (1, 4):
        state = state_of(weights, jaxtrain.make_mesh(1, fsdp), lora=True)
        step = jaxtrain.make_train_step(language_model_loss)
        for _ in range(4):
            state, metrics = step(state, batch)
            losses.setdefault(fsdp, []).append(float(metrics["loss"]))
    start = their_logits(transformers, tmp_path / "in")[:, :-1]
    first = optax.softmax_cross_entropy_with_integer_labels(start, TOKENS[:, 1:]).mean()
    assert losses[4] == pytest.approx(losses[1], abs=1e-4)
    assert losses[4][-1] < losses[4][0] == pytest.approx(float(first), abs=1e-4)

    assert len(jax.tree.leaves(state.params)) == 10 == len(jax.tree.leaves(state.opt_state[0].mu))
    for path, frozen in named_leaves(state.frozen).items():
        assert frozen.addressable_shards[0].data.size * 4 == frozen.size
        np.testing.assert_array_equal(frozen, weights.read(path))
    write_folder(tmp_path, weights_of(state.model), "float32")
    np.testing.assert_allclose(their_logits(transformers, tmp_path), logits(state), atol=1e-4)


def random_weights(**options):
    shape = TransformerConfig(64, 32, d_model=32, num_heads=4, num_layers=1, d_ff=48, **options)
    random = np.random.default_rng(0)
    arrays = {
        p: random.normal(0, 0.3, size).astype("float32")
        for p, size in parameter_shapes(shape).items()
    }
    return Weights(shape, arrays.__getitem__)


def test_gpt2s_shape_without_biases_or_tying_exports_as_gpt2(transformers, tmp_path):
    weights = random_weights(
        positions="learned", norm="layernorm", activation="gelu", tie_embeddings=False
    )
    assert write_folder(tmp_path, weights, "float32") == "gpt2"
    np.testing.assert_allclose(
        their_logits(transformers, tmp_path), logits(state_of(weights)), atol=1e-4
    )


def test_a_shape_with_no_class_in_transformers_opens_again(tmp_path):
    weights = random_weights(activation="relu2", qk_norm=True, rope_scaling=(8, 1, 4, 16))
    assert write_folder(tmp_path, weights, jnp.float32) == "jaxtrain"
    again = read_folder(tmp_path)
    assert again.shape == weights.shape
    for path in parameter_shapes(weights.shape):
        np.testing.assert_array_equal(again.read(path), weights.read(path))


def test_every_family_is_compared_with_transformers():
    compared = {model_type for model_type, _ in [*FAMILIES.values(), *MODELS.values()]}
    compared |= {"jaxtrain", "idefics3", "smolvlm", "florence2"}  # See recipes/vlm.
    compared -= {wrapper for family in families.FAMILIES for wrapper, _ in family.wrappers}
    assert {family.model_type for family in families.FAMILIES} == compared


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "phi3"}, "'phi3'.*gpt2, llama, mistral, qwen2"),
        ({"model_type": "qwen3_5_moe"}, "mixture of experts"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "enable_moe_block"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5_text", "layer_types": ["mamba"] * 2}, "layer_types"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "truncate"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"factor": 8}}, "without a rope_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "malformed"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(jaxtrain.ConfigError, match=named):
        Architecture.read({"config.json": {"model_type": "llama", **LLAMA, **change}}, "some/model")


def test_files_that_do_not_match_their_config_are_refused(tmp_path):
    weights = random_weights(tie_embeddings=False, bias=True)
    write_folder(tmp_path, weights, "float32")

    def refused(message, **change):
        shape = dataclasses.replace(weights.shape, **change)
        (tmp_path / "config.json").write_text(
            json.dumps(Architecture(shape).config_files()["config.json"])
        )
        with pytest.raises(jaxtrain.DataError, match=message):
            read_folder(tmp_path).read("blocks/0/up/kernel")

    refused("lacks model.layers.1", num_layers=2)
    refused("also holds .*bias", bias=False)
    refused("up_proj.weight in a shape", d_ff=64)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    refused("damaged")
    file.rename(tmp_path / "pytorch_model.bin")
    refused("Pickled weights")
