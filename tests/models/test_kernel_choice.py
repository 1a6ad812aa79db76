"""The chooser of attention kernels, with planted ones on a CPU. No test reads a real clock."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import pytest

import jaxtrain
from jaxtrain.core import kernel_choices
from jaxtrain.models.attention import choice, trial
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.kernels import Kernel, Shape
from jaxtrain.training import distributed
from tests.models.test_meshes import SHAPE, new_state, packed_batch
from tests.processes import launch

CALL = Shape(rows=2, length=16, heads=2, kv_heads=1, head_dim=8, dtype="float32", packed=True)


def right(name):
    """A correct kernel that leaves its name in a lowered program."""
    return Kernel(jax.named_call(attention, name=f"planted_{name}"))


def wrong(q, k, v, **options):
    return attention(1.05 * q, k, v, **options)


def wrong_gradient(q, k, v, **options):
    return attention(q, jax.lax.stop_gradient(k), v, **options)


def leaking(q, k, v, *, causal, segment_ids):
    """So faintly that its outputs and gradients are within the tolerance."""
    across = attention(q, k, v, causal=causal)
    return attention(q, k, v, causal=causal, segment_ids=segment_ids) + 1e-5 * across


def failing(q, k, v, **options):
    """It traces and lowers, and only XLA refuses it."""
    missing = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(q.shape, q.dtype))
    return attention(q, k, v, **options) + missing(jax.lax.stop_gradient(q))


KERNELS = {
    **{name: right(name) for name in ("slow", "quick")},
    **{f.__name__: Kernel(f) for f in (wrong, wrong_gradient, leaking, failing)},
    "not_finite": Kernel(lambda q, k, v, **options: attention(q, k, v, **options) * jnp.nan),
    "unfit": Kernel(attention, lambda shape: "longer rows"),
}


def start_anew(monkeypatch, **seconds):
    """A fresh process on a device that has the named kernels, which take so long."""
    table = {name: KERNELS[name] for name in seconds if name != "portable"}
    times = {table.get(name, trial.PORTABLE): time for name, time in seconds.items()}

    def try_kernel(kernel, shape, *, timed):
        found = untimed_trial(kernel, shape)
        is_timed = timed and not found.problem
        return dataclasses.replace(found, seconds=times.get(kernel, 5) if is_timed else None)

    monkeypatch.setitem(trial.FUSED, "cpu", table)
    monkeypatch.setattr(trial, "try_kernel", try_kernel)
    monkeypatch.setattr(kernel_choices, "kept", {})
    monkeypatch.setattr(kernel_choices, "_deterministic", False)
    choice._tried_once.cache_clear()
    choice._say_once.cache_clear()


untimed_trial = functools.cache(functools.partial(trial.try_kernel, timed=False))


@pytest.fixture
def device(monkeypatch, caplog):
    caplog.set_level("INFO", "jaxtrain")
    return functools.partial(start_anew, monkeypatch)


def chosen(wanted="auto"):
    kernel = choice.choose_kernel(wanted, CALL)
    return next(name for name, each in trial.candidates().items() if each is kernel)


@pytest.mark.parametrize(
    "name, reason",
    [
        ("wrong", "its outputs are off by"),
        ("wrong_gradient", "its gradients are off by"),
        ("leaking", "it leaks between documents"),
        ("failing", "it failed to compile or run"),
        ("unfit", "it needs longer rows"),
    ],
)
def test_a_bad_kernel_is_passed_over_with_a_line_however_fast(device, caplog, name, reason):
    device(**{name: 1}, slow=3, quick=2)
    assert chosen() == chosen() == "quick"
    assert caplog.text.count(f"{name} is passed over, since {reason}") == 1
    with pytest.raises(jaxtrain.ConfigError, match=f"model.attention is {name}, but {reason}"):
        chosen(name)


def test_results_that_are_not_finite_fail():
    assert untimed_trial(KERNELS["not_finite"], CALL).is_wrong


def test_the_portable_path_wins_over_a_slower_kernel_unless_that_is_named(device):
    device(slow=9, portable=5)
    assert (chosen(), chosen("slow")) == ("portable", "slow")


@pytest.mark.parametrize("by_flag", [False, True])
def test_timing_never_decides_a_deterministic_run(device, monkeypatch, by_flag):
    device(wrong=1, slow=9, quick=2)
    if by_flag:
        monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops=true")
    else:
        kernel_choices.begin_run(deterministic=True)
    assert chosen() == "slow"


def test_a_deterministic_run_passes_over_a_kernel_whose_bits_vary(device, monkeypatch, caplog):
    device(quick=1)
    monkeypatch.setattr(trial, "try_kernel", lambda *_, **__: trial.Trial(repeats=False))
    kernel_choices.begin_run(deterministic=True)
    assert chosen() == "portable" and "other bits at each call" in caplog.text


def test_a_stored_kernel_that_fails_here_is_replaced_with_a_word(device, caplog):
    device(failing=1, quick=2)
    kernel_choices.restore({str(CALL): "failing"})
    assert chosen() == "quick"
    assert "This run used failing attention" in caplog.text


@pytest.mark.parametrize("order", [("quick", "failing"), ("failing", "quick")])
def test_hosts_never_part_ways_over_a_stored_kernel_that_fails_on_one(device, monkeypatch, order):
    monkeypatch.setattr(kernel_choices, "first_proposal", {}.setdefault)

    def resume_on_a_host(where_it_is):
        device(quick=1, failing=1)
        trial.FUSED["cpu"] = {"fused": KERNELS[where_it_is]}
        kernel_choices.restore({str(CALL): "fused"})
        return chosen()

    resume_on_a_host(order[0])
    with pytest.raises(jaxtrain.ConfigError, match="Give all hosts the same devices"):
        resume_on_a_host(order[1])


def test_a_trial_gives_the_time_of_one_call(monkeypatch):
    calls = []

    def seven_seconds(q, k, v, **options):
        jax.debug.callback(lambda: calls.append(1))
        return attention(q, k, v, **options)

    monkeypatch.setattr(trial, "time", types.SimpleNamespace(perf_counter=lambda: 7 * len(calls)))
    assert trial.try_kernel(Kernel(seven_seconds), CALL).seconds == 7


def test_a_model_without_a_config_gets_a_kernel_tried_on_each_devices_part(device):
    device(wrong=1, quick=2)
    shape = dataclasses.replace(SHAPE, num_layers=1, num_kv_heads=2)
    mesh = jaxtrain.make_mesh(2, 1, 2)
    state = jaxtrain.create_sharded(lambda: new_state(shape), mesh)
    step = jaxtrain.make_train_step(jaxtrain.language_model_loss, accumulation=2)
    text = step.trace(state, packed_batch(0)).lower().as_text(debug_info=True)
    assert "planted_quick" in text
    assert kernel_choices.kept[str(CALL)] == "quick"


def test_only_the_shape_that_trains_is_tried(device, command, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 99)
    settings = [
        *("--data", text, f"run_dir={tmp_path / 'run'}", "tokenizer.kind=byte", "mesh.data=2"),
        *("data.seq_len=16", "data.batch_size=24", "data.val_fraction=0.2", "samples.every=0"),
        *(
            "model={d_model: 16, num_heads: 2, num_layers: 1}",
            "checkpoint.monitor=val/token_accuracy",
        ),
        "train={accumulation: 4, steps: 1, tensorboard: false}",
    ]
    device(quick=2)
    tried, try_kernel = set(), trial.try_kernel

    def noting(kernel, shape, *, timed):
        tried.add(shape.rows)
        return try_kernel(kernel, shape, timed=timed)

    monkeypatch.setattr(trial, "try_kernel", noting)
    command("inspect", *settings)
    assert not tried
    command(*settings)
    assert tried == {3}


def test_a_resume_keeps_the_choice_or_says_that_it_cannot(device, command, tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    settings = [
        *("--data", text, f"run_dir={tmp_path / 'run'}", "tokenizer.kind=byte", "mesh.data=1"),
        *("data.seq_len=16", "data.batch_size=2", "data.val_fraction=0", "train.accumulation=1"),
        *("model.d_model=16", "model.num_heads=2", "model.num_layers=1", "samples.every=0"),
        *("train.tensorboard=false", "optimizer.schedule=constant"),
    ]
    device(slow=3, quick=2)
    assert "causal): quick\n" in command(*settings, "train.steps=1").err
    device(slow=1, quick=2)
    assert "causal): quick\n" in command(*settings, "train.steps=2").err
    device()
    said = command(*settings, "train.steps=3").err
    assert "This run used quick attention, which this device does not have" in said


def test_two_hosts_whose_timings_disagree_take_the_same_kernel():
    statuses, outputs = launch(__name__)
    assert statuses == [0, 0], outputs
    answers = {output.partition("Chosen: ")[2].split()[0] for output in outputs}
    assert answers in ({"slow"}, {"quick"})


if __name__ == "__main__":
    distributed.init_distributed()
    start_anew(pytest.MonkeyPatch(), slow=1 + 2 * jax.process_index(), quick=2)
    print("Chosen:", chosen())
