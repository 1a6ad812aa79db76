import jax
import numpy as np
import pytest

from jaxtrain.core.compile import make_train_step
from jaxtrain.core.optimizers import optimizer
from jaxtrain.core.state import TrainState
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.tools.benchmark.denoising import given_noise_loss
from jaxtrain.tools.benchmark.models import named_weights

torch = pytest.importorskip("torch")

from benchmarks.versus_torch import nanogpt_recipe  # noqa: E402
from jaxtrain.tools.benchmark.pytorch import diffusion, lm  # noqa: E402
from jaxtrain.tools.benchmark.pytorch.step import make_torch_step  # noqa: E402

GPT2 = {"positions": "learned", "norm": "layernorm", "activation": "gelu", "bias": True}
LLAMA = {"num_kv_heads": 2, "tie_embeddings": False}
SETTINGS = {"lr": 3e-3, "weight_decay": 0.1, "betas": (0.9, 0.99), "clip_norm": 0.5}


def twins(length, std, **shape):
    config = TransformerConfig(50, length, d_model=32, num_heads=4, num_layers=2, d_ff=48, **shape)
    rng = np.random.default_rng(0)
    model = jax.tree.map(
        lambda x: jax.device_put(rng.normal(x.ndim == 1, std, x.shape).astype("f")),
        jax.eval_shape(lambda: Transformer(config, jax.random.key(0))),
    )
    return model, lm.open_transformer(config, named_weights(model))


# The longer rows take the blocked path through attention.
@pytest.mark.parametrize(("shape", "length"), [(GPT2, 24), (LLAMA, 515)], ids=["gpt2", "llama"])
def test_fifty_steps_match_pytorch(shape, length):
    model, twin = twins(length, 0.1, **shape)
    state = TrainState.create(model, optimizer("adamw", schedule="constant", **SETTINGS))
    step = make_train_step(language_model_loss)
    torch_step = make_torch_step(twin, lm.language_model_loss, **SETTINGS)
    rng = np.random.default_rng(0)
    ours, theirs = [], []
    for _ in range(50):
        text = (rng.integers(1, 3, (2, length + 1)).cumsum(1) % 50).astype(np.int32)
        mask = rng.random((2, length)) < 0.8
        batch = {"inputs": text[:, :-1], "targets": text[:, 1:], "mask": mask}
        state, metrics = step(state, batch)
        ours.append(float(metrics["loss"]))
        theirs.append(float(torch_step(batch)))
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)
    assert ours[-1] < ours[0] - 0.5


@pytest.mark.parametrize(
    "shape",
    [
        GPT2 | {"activation": "gelu_tanh", "bias": False, "norm_eps": 0.1},
        LLAMA | {"activation": "relu2", "qk_norm": True, "head_dim": 12, "rope_theta": 50.0},
        LLAMA | {"qkv_bias": True, "rope_theta": 50.0, "rope_scaling": (8, 1, 4, 32)},
    ],
)
def test_the_other_options_give_pytorchs_logits(shape):
    model, twin = twins(12, 0.3, **shape)
    tokens = np.random.default_rng(0).integers(0, 50, (2, 12))
    expected = twin(torch.from_numpy(tokens)).detach()
    np.testing.assert_allclose(jax.jit(lambda m: m(tokens))(model), expected, atol=1e-4)


def test_the_denoiser_gives_pytorchs_loss():
    config = TransformerConfig(1, 3, d_model=16, num_heads=2, num_layers=1, d_ff=24, qk_norm=True)
    sizes = {"shape": (6, 9, 2), "patch_size": 3, "unconditional": {}, "text_width": 5}
    rng = np.random.default_rng(0)
    model = jax.tree.map(
        lambda x: jax.device_put(rng.normal(0, 0.4, x.shape).astype("f")),
        jax.eval_shape(lambda: DiffusionTransformer(config, jax.random.key(0), **sizes)),
    )
    batch = {
        "noisy": rng.standard_normal((2, 6, 9, 2), "f"),
        "target": rng.standard_normal((2, 6, 9, 2), "f"),
        "t": rng.random(2, "f"),
        "text_embeddings": rng.standard_normal((2, 3, 5), "f"),
        "text_mask": np.array([[1, 1, 1], [1, 0, 0]], bool),
    }
    tensors = {name: torch.tensor(x.copy()) for name, x in batch.items()}
    twin = diffusion.TorchDenoiser(config, named_weights(model), (6, 9, 2), 3)
    expected = diffusion.denoising_loss(twin, tensors).item()
    assert jax.jit(given_noise_loss)(model, batch, None).mean() == pytest.approx(expected, 1e-5)


def test_nanogpts_recipe_starts_from_chance_and_learns(tmp_path):
    (text := tmp_path / "text.txt").write_text("abcdefgh" * 100)
    assert nanogpt_recipe.main(text, seed=0, steps=0) == pytest.approx(np.log(8), abs=0.5)
    assert nanogpt_recipe.main(text, seed=0, steps=12) < np.log(8) - 0.5
