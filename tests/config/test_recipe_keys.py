from jaxtrain.config.recipe_keys import unused_keys
from jaxtrain.config.sources import as_plain, resolve


def test_diffusion_has_defaults_of_its_own_that_settings_overrule():
    assert resolve({}).train.ema_decay is None
    train = resolve({"recipe": "diffusion", "train": {"steps": 5}}).train
    assert (train.ema_decay, train.ema_warmup, train.steps) == (0.999, True, 5)
    plain = resolve({"recipe": "diffusion", "train": {"ema_decay": None}})
    assert resolve({}, under=plain).train.ema_decay is None


def test_only_changed_keys_of_the_other_recipe_are_named():
    data = {"image_size": 64, "pack": False, "tasks": {"a": {"path": "x", "latent_scale": 2}}}
    for recipe, expected in {
        "lm": {"data.image_size", "data.tasks.a.latent_scale"},
        "diffusion": {"data.pack"},
        "own:recipe": set(),
    }.items():
        stored = resolve(as_plain(resolve({"recipe": recipe, "data": data})))  # Every key is set.
        assert set(unused_keys(stored, f"recipe: {recipe}")) == expected
