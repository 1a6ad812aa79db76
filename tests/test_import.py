import subprocess
import sys

import pytest

import jaxtrain


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_importing_the_package_does_not_import_jax():
    run("import sys, jaxtrain; assert not {'jax', 'numpy'} & set(sys.modules)")


def test_the_core_and_the_models_need_only_the_jax_stack_and_touch_no_device():
    run("""
import importlib, pkgutil, sys

for name in "grain pydantic tokenizers safetensors huggingface_hub ruamel torch".split():
    sys.modules[name] = None
# Flax itself imports rich, so that can be blocked only afterwards.
import flax.nnx, jax, optax
for name in [name for name in sys.modules if name.split(".")[0] == "rich"] + ["rich"]:
    sys.modules[name] = None

settings = dict(jax.config.values)
for part in ("jaxtrain.core", "jaxtrain.models"):
    for module in pkgutil.walk_packages(importlib.import_module(part).__path__, part + "."):
        importlib.import_module(module.name)
assert {"jaxtrain.core.step", "jaxtrain.models.lm.transformer"} <= set(sys.modules)
assert settings.items() <= jax.config.values.items()
# This raises once a device has been touched.
jax.config.update("jax_num_cpu_devices", 3)
assert jax.device_count("cpu") == 3
""")


def test_every_public_name_loads():
    assert [getattr(jaxtrain, name).__name__ for name in jaxtrain.__all__] == jaxtrain.__all__
    with pytest.raises(AttributeError, match="attribute Trainor"):
        jaxtrain.Trainor  # noqa: B018
