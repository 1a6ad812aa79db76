"""`load_torch` against PyTorch's own outputs. Square shapes leave wrong layouts no error to hit."""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jaxtrain
from jaxtrain import ConfigError, DataError, load_torch

RNG = np.random.default_rng(0)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def shapes(build):
    return nnx.eval_shape(lambda: build(nnx.Rngs(0)))


class Holder(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, part)


def linear(rngs, **options):
    return nnx.Linear(2, 2, rngs=rngs, **options)


def dense(name, dtype="float32"):
    weight, bias = RNG.normal(size=(2, 2)), RNG.normal(size=2)
    return {f"{name}.weight": weight.astype(dtype), f"{name}.bias": bias.astype(dtype)}


def upsampling(flag):
    options = {"padding": ((2, 2), (2, 2)), "transpose_kernel": flag}
    return lambda r: nnx.ConvTranspose(4, 4, (4, 4), 2, rngs=r, **options)


LAYERS = {
    "linear": (lambda nn: nn.Linear(4, 4), lambda r: nnx.Linear(4, 4, rngs=r), 0),
    "heads": (lambda nn: nn.Linear(4, 4), lambda r: nnx.LinearGeneral(4, (2, 2), rngs=r), 0),
    "conv1d": (
        lambda nn: nn.Conv1d(4, 4, 2, groups=2),
        lambda r: nnx.Conv(4, 4, 2, padding="VALID", feature_group_count=2, rngs=r),
        1,
    ),
    "conv2d": (
        lambda nn: nn.Conv2d(4, 4, 4, 2, 1),
        lambda r: nnx.Conv(4, 4, (4, 4), 2, padding=1, rngs=r),
        2,
    ),
    "transposed": (lambda nn: nn.ConvTranspose2d(4, 4, 4, 2, 1), upsampling(False), 2),
    "transposed kernel": (lambda nn: nn.ConvTranspose2d(4, 4, 4, 2, 1), upsampling(True), 2),
    "batch norm": (
        lambda nn: nn.BatchNorm2d(4),
        lambda r: nnx.BatchNorm(4, use_running_average=True, rngs=r),
        2,
    ),
    "layer norm": (lambda nn: nn.LayerNorm(4), lambda r: nnx.LayerNorm(4, epsilon=1e-5, rngs=r), 0),
    "rms norm": (lambda nn: nn.RMSNorm(4, 1e-6), lambda r: nnx.RMSNorm(4, rngs=r), 0),
    "group norm": (
        lambda nn: nn.GroupNorm(2, 4),
        lambda r: nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=r),
        2,
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_gives_pytorchs_outputs(torch, tmp_path, kind):
    theirs, ours, window_axes = LAYERS[kind]
    net = torch.nn.Sequential(torch.nn.Identity(), theirs(torch.nn)).eval()
    for tensor in net.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    torch.save(net.state_dict(), tmp_path / "net.pt")
    model = load_torch(shapes(lambda r: nnx.Sequential(jnp.asarray, ours(r))), tmp_path / "net.pt")
    x = torch.randn(3, 4, *[5] * window_axes)
    expected = net(x).detach().movedim(1, -1).numpy()
    found = jax.jit(lambda model, x: model(x))(model, x.movedim(1, -1).numpy())
    np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=1e-5)


def test_a_training_checkpoint_of_a_wrapped_model_in_bfloat16(torch, tmp_path, caplog):
    net = torch.nn.Linear(2, 2).bfloat16()
    wrapped = {f"_orig_mod.module.fc.{name}": x for name, x in net.state_dict().items()}
    optimizer = torch.optim.Adam(net.parameters()).state_dict()
    torch.save({"epoch": 3, "model_state_dict": wrapped, "adam": optimizer}, tmp_path / "best.pt")
    model = Holder(fc=linear(nnx.Rngs(0)))
    assert load_torch(model, tmp_path / "best.pt") is model
    assert model.fc.kernel.dtype == jnp.float32
    np.testing.assert_array_equal(model.fc.kernel[...], net.weight.detach().float().T)
    assert "not ['epoch', 'adam']" in caplog.text and "rounded" not in caplog.text


@pytest.mark.parametrize("name", ["tied.pt", "tied.safetensors"])
def test_tied_weights_load_into_a_tied_model_and_warn_in_an_untied_one(
    torch, tmp_path, caplog, name
):
    from safetensors.torch import save_model

    parts = {"wte": torch.nn.Embedding(2, 2), "head": torch.nn.Linear(2, 2, bias=False)}
    net, file = torch.nn.ModuleDict(parts), tmp_path / name
    net.head.weight = net.wte.weight
    torch.save(net.state_dict(), file) if name == "tied.pt" else save_model(net, file)
    tied = load_torch(shapes(lambda r: Holder(wte=nnx.Embed(2, 2, rngs=r))), file)
    np.testing.assert_array_equal(tied.wte.embedding[...], net.wte.weight.detach())
    assert "tied to wte.weight" in caplog.text and "apart" not in caplog.text
    untied = shapes(lambda r: Holder(wte=nnx.Embed(2, 2, rngs=r), head=linear(r, use_bias=False)))
    np.testing.assert_array_equal(load_torch(untied, file).head.kernel, net.wte.weight.detach().T)
    assert "will train apart" in caplog.text


def test_a_shared_layer_takes_either_name_but_not_two_values():
    layer, weights = linear(nnx.Rngs(0)), dense("b")
    load_torch(Holder(a=layer, b=layer), weights)
    np.testing.assert_array_equal(layer.bias[...], weights["b.bias"])
    with pytest.raises(ConfigError, match=r"unequal there: b\.weight and a\.weight"):
        load_torch(Holder(a=layer, b=layer), weights | dense("a"))


def test_numpy_values_beside_the_weights_are_passed_over(torch, tmp_path):
    weights = torch.nn.Linear(2, 2).state_dict()
    beside = {"loss": np.float64(0.5), "curve": np.ones(3), "notes": np.array([{}], object)}
    torch.save({"state_dict": weights, **beside}, tmp_path / "net.pt")
    loaded, expected = (load_torch(shapes(linear), x) for x in (tmp_path / "net.pt", weights))
    np.testing.assert_array_equal(loaded(np.eye(2)), expected(np.eye(2)))


def test_files_that_need_an_unpickle_or_a_choice_are_refused(torch, tmp_path):
    net, file = torch.nn.Linear(2, 2), tmp_path / "net.pt"
    weights = net.state_dict()
    for content, message in [
        (net, r"Linear\), which can run any code"),
        ({"model": weights, "args": argparse.Namespace()}, "argparse.Namespace"),
        ({"g": weights, "d": weights}, r"several state dicts, \['g', 'd'\]"),
        ({"epoch": 1}, "no state dict"),
        (net.weight.data, "holds a Tensor"),
    ]:
        torch.save(content, file)
        with pytest.raises(DataError, match=message):
            load_torch(shapes(linear), file)
    for damaged in (file.read_bytes()[:200], b"", b"version https://git-lfs"):
        file.write_bytes(damaged)
        with pytest.raises(DataError, match="damaged"):
            load_torch(shapes(linear), file)


def test_safetensors_need_no_pytorch_and_checkpoints_say_that_they_do(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    save_file(weights := dense("module.fc", "float16"), tmp_path / "net.safetensors")
    model = load_torch(shapes(lambda r: Holder(fc=linear(r))), tmp_path / "net.safetensors")
    np.testing.assert_array_equal(model.fc.kernel[...], weights["module.fc.weight"].T)
    (tmp_path / "net.pt").touch()
    with pytest.raises(DataError, match="needs PyTorch"):
        load_torch(model, tmp_path / "net.pt")


def test_every_misfit_is_listed_and_the_model_is_left_alone():
    model = Holder(**{name: linear(nnx.Rngs(0)) for name in "abcd"})
    weights = dense("a") | dense("b") | dense("c", "int8") | dense("e") | {"b.bias": np.ones(3)}
    with pytest.raises(ConfigError) as error:
        load_torch(model, weights)
    assert "Missing: d.weight, d.bias\n  Extra: e.weight, e.bias\n" in str(error.value)
    assert "b.bias is [3] and should be [2], c.weight is int8" in str(error.value)
    assert not model.a.bias[...].any()


def test_rename_goes_by_whole_parts_and_none_keeps_the_models_own(caplog):
    weights = dense("net.1") | dense("net.10") | dense("head")
    rules = {"net.1": "a", "net": "rest", "head": None}

    def function(name):
        return None if "head" in name else name.replace("net.1.", "a.").replace("net", "rest")

    for rename in (rules, function):
        rngs = nnx.Rngs(0)
        model = Holder(a=linear(rngs), rest=nnx.Dict({"10": linear(rngs)}), head=linear(rngs))
        load_torch(model, weights, rename)
        np.testing.assert_array_equal(model.a.bias[...], weights["net.1.bias"])
        np.testing.assert_array_equal(model.rest["10"].bias[...], weights["net.10.bias"])
        assert not model.head.bias[...].any()
    assert "['head.weight', 'head.bias'] keep the model's own values" in caplog.text
    with pytest.raises(ConfigError, match="rename has 'haed'"):
        load_torch(model, weights, {"haed": None})


def test_what_no_file_can_show_gets_a_warning(torch, caplog):
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Linear(8, 4), nn.LayerNorm(4), nn.Linear(4, 2))

    def build(r):
        last = nnx.Linear(4, 2, param_dtype=jnp.bfloat16, rngs=r)
        first = nnx.Conv(1, 2, (1, 1), rngs=r), nnx.Linear(8, 4, rngs=r)
        return nnx.Sequential(*first, nnx.LayerNorm(4, rngs=r), last)

    load_torch(shapes(build), net.state_dict())
    assert "['1'] may take a flattened feature map" in caplog.text
    assert "['2'] have NNX's epsilon" in caplog.text
    assert "['3.weight', '3.bias'] are rounded" in caplog.text


def test_a_sharded_variable_stays_sharded_and_shares_no_memory_with_the_source():
    model, weights = Holder(fc=linear(nnx.Rngs(0))), dense("fc")
    sharding = jax.NamedSharding(jaxtrain.make_mesh(data=2), jax.P("data"))
    model.fc.bias.set_value(jax.device_put(model.fc.bias[...], sharding))
    load_torch(model, weights)
    expected = weights["fc.bias"].copy()
    weights["fc.bias"] += 1
    assert model.fc.bias.get_value().sharding == sharding
    np.testing.assert_array_equal(model.fc.bias[...], expected)
