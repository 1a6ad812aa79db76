import pytest

from jaxtrain import Config
from jaxtrain.config.keys import unread_keys
from jaxtrain.config.sources import as_plain, resolve
from jaxtrain.recipes.registry import configure


def test_diffusion_has_defaults_of_its_own_that_settings_overrule():
    def diffusion(**train):
        data = {"tasks": {"a": {"path": "builtin:shapes"}}}
        return configure(resolve({"recipe": "diffusion", "data": data, "train": train}))

    assert resolve({}).train.ema_decay is None
    train = diffusion(steps=5).train
    assert (train.ema_decay, train.ema_warmup, train.steps) == (0.999, True, 5)
    assert configure(resolve({}, under=diffusion(ema_decay=None))).train.ema_decay is None


def test_a_default_fills_only_keys_that_are_unset_or_to_be_worked_out():
    config = Config(model={"d_model": 128, "d_ff": None, "head_dim": None}).with_purpose("load")
    filled = config.with_defaults(model={"d_model": 8, "d_ff": 8, "head_dim": 8, "num_layers": 8})
    model = filled.model
    assert (model.d_model, model.d_ff, model.head_dim, model.num_layers) == (128, 8, None, 8)
    assert filled.purpose == "load" and "purpose" not in as_plain(filled)


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        (
            ["language", "tokenizer"],
            {"pictures": ["data.image_size"], "denoising": ["data.tasks.a.latent_scale"]},
        ),
        (["denoising", "pictures", "tokenizer"], {"language": ["data.pack"]}),
        (None, {}),
    ],
)
def test_only_changed_keys_of_other_topics_are_named(reads, expected):
    data = {"image_size": 64, "pack": False, "tasks": {"a": {"path": "x", "latent_scale": 2}}}
    stored = resolve(as_plain(resolve({"data": data})))  # Every key is set.
    assert unread_keys(stored, reads) == expected
