"""`jaxtrain check` at tiny sizes. Each check gets a planted fault, and must find it."""

import dataclasses
import json
import math
import sys
import tempfile

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.cli import runtime
from jaxtrain.core import compile as compiled
from jaxtrain.core.sharding import one_device
from jaxtrain.main import main
from jaxtrain.models import wide_sums
from jaxtrain.models.attention import trial
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.kernels import Kernel, Shape
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.recipes import assembly
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.tools.checks import devices, suite, workload
from jaxtrain.tools.checks.environment import without_paths
from jaxtrain.tools.checks.outcome import Outcome, verdict
from jaxtrain.tools.checks.workload import Sizes, Workload
from jaxtrain.training import trainer
from jaxtrain.training.callbacks import diagnostics
from jaxtrain.training.checkpoints import checkpoint
from tests.processes import launch

MODEL = Workload(TransformerConfig(8, 16, 16, 2, 1, 16), rows=2)
TINY = Sizes((Shape(1, 16, 2, 1, 8, "float32", packed=True),), MODEL, MODEL, seconds=0)


@pytest.fixture
def check(command, monkeypatch):
    """`check(name, status=1)` runs the command with that check alone, and gives its result."""
    checks = suite.CHECKS
    monkeypatch.setattr(runtime, "may_use_gpu", lambda: False)

    def run(name, status, sizes=TINY):
        monkeypatch.setattr(workload, "sizes_for_device", lambda: sizes)
        monkeypatch.setattr(suite, "CHECKS", {name: checks[name]})
        report = json.loads(command("check", "--json", status=status).out)
        assert report["ok"] == (status == 0)
        return report["checks"][name]

    return run


def ignores_documents(q, k, v, *, causal, segment_ids):
    return attention(q, k, v, causal=causal)


def does_not_compile(q, k, v, *, causal, segment_ids):
    raise NotImplementedError("no plan in /home/ada/kernels")


def test_a_wrong_kernel_fails_and_one_that_does_not_run_is_only_named(check, monkeypatch):
    monkeypatch.setitem(trial.FUSED, "cpu", {"absent": Kernel(does_not_compile)})
    result = check("attention", status=0)
    assert "absent is passed over" in result["summary"] and "ada" not in json.dumps(result)

    monkeypatch.setitem(trial.FUSED, "cpu", {"planted": Kernel(ignores_documents)})
    summary = check("attention", status=1)["summary"]
    assert "planted is WRONG: it leaks" in summary and "portable is right" in summary


def test_a_fault_of_portable_attention_is_found_though_all_kernels_share_it(check, monkeypatch):
    def wrong_gradient(q, k, v, **options):
        return attention(q, 1.01 * k - 0.01 * jax.lax.stop_gradient(k), v, **options)

    monkeypatch.setattr(trial, "attention", wrong_gradient)
    monkeypatch.setattr(trial, "PORTABLE", Kernel(wrong_gradient))
    result = check("attention", status=1)
    assert result["figures"]["portable_error"] == pytest.approx(0.01, rel=0.01)
    assert "portable is right" in result["summary"]  # Compared with itself, it would pass.


def test_float32_that_is_rounded_as_tf32_is_fails(check, monkeypatch):
    assert check("float32", status=0)["figures"]["error"] < 1e-6
    monkeypatch.setattr(assembly, "compute_dtype", lambda config: jnp.float16)  # The same 11 bits.
    assert 1e-4 < check("float32", status=1)["figures"]["error"] < 1e-3


def test_float32_is_checked_under_the_setting_that_training_gives_an_accelerator():
    seen = set()

    def loss_fn(model, batch, key):
        seen.add(jax.config.jax_default_matmul_precision)
        return model["w"] * batch["x"]

    recipe = Recipe(lambda key: {"w": 1.0}, loss_fn, tasks={})
    workload.Gradients(recipe, "float32", one_device())({"x": jnp.ones(1)})
    assert seen == {"float32"}


def test_an_embedding_gradient_that_is_summed_in_16_bits_fails(check, monkeypatch):
    monkeypatch.setattr(wide_sums, "lookup", lambda table, ids: table[ids])
    sizes = dataclasses.replace(TINY, small=Workload(MODEL.shape, rows=128))
    assert check("bfloat16", status=1, sizes=sizes)["figures"]["parameter"] == "embed_tokens"


def test_idle_devices_and_rows_that_reach_no_device_fail(check, monkeypatch):
    place = compiled.place_plain_batch

    def first_rows_everywhere(batch, mesh, **options):
        batch = {name: jnp.tile(x[: MODEL.rows], (mesh.size, 1)) for name, x in batch.items()}
        return place(batch, mesh, **options)

    monkeypatch.setattr(compiled, "place_plain_batch", first_rows_everywhere)
    figures = check("devices", status=1)["figures"]
    assert figures["used"] == jax.device_count() and figures["error"] > 0.1

    monkeypatch.setattr(compiled, "place_plain_batch", place)
    monkeypatch.setattr(devices, "make_mesh", one_device)
    figures = check("devices", status=1)["figures"]
    assert figures["used"] == 1 and figures["error"] < 1e-5


def test_a_resume_that_loses_the_last_bits_of_the_average_fails(check, monkeypatch, tmp_path):
    restore = checkpoint.restore

    def lossy(folder, like):
        state = restore(folder, like)
        return state.replace(ema=optax.tree.scale(1 + 1e-6, state.ema))

    monkeypatch.setattr(checkpoint, "restore", lossy)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert "differ, such as ema/" in check("resume", status=1)["summary"]
    assert not list(tmp_path.glob("jaxtrain-check-*"))


def test_a_run_that_starts_anew_is_no_resume_though_it_ends_alike(check, monkeypatch):
    monkeypatch.setattr(trainer, "restore_run", lambda *arguments: None)
    assert "took the steps [1, 2, 3, 4, 5, 6]" in check("resume", status=1)["summary"]


def test_beside_a_gpu_the_resume_alone_runs_under_the_deterministic_flags(command, monkeypatch):
    monkeypatch.setattr(runtime, "may_use_gpu", lambda: True)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setattr(suite, "CHECKS", {"resume": None})  # Only the child has the real one.
    report = json.loads(command("check", "--json").out)
    assert "exclude_nondeterministic_ops" in report["checks"]["resume"]["figures"]["xla_flags"]
    assert "deterministic" not in json.dumps(report["flags"])


def test_a_child_that_is_killed_fails_the_resume(check, monkeypatch):
    monkeypatch.setattr(runtime, "may_use_gpu", lambda: True)
    killed = [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]
    monkeypatch.setattr("jaxtrain.cli.check._CHILD", killed)
    assert "status -9" in check("resume", status=1)["summary"]


def test_the_speed_has_its_share_of_a_known_peak_and_a_rising_loss_fails(check, monkeypatch):
    monkeypatch.setattr(diagnostics, "known_peak_tflops", {"cpu": 0.5}.get)
    monkeypatch.setattr(assembly, "optimizer", lambda **settings: optax.adam(-1e-2))
    figures = check("speed", status=1)["figures"]
    assert figures["last_loss"] > figures["first_loss"]
    flops = 6 * figures["parameters"] * figures["tokens_per_second"]
    assert figures["share_of_peak"] == pytest.approx(flops / (0.5e12 * jax.device_count()))


def test_an_error_hides_no_other_check_and_the_report_holds_nothing_private(command, monkeypatch):
    def crash(sizes):
        raise OSError("Cannot open '/home/ada lovelace/x'.")

    checks = {
        "first": crash,
        "second": lambda sizes: verdict(False, "off", error=math.nan),
        "third": lambda sizes: Outcome("skipped", "no folder"),
        "last": lambda sizes: verdict(True, "fine"),
    }
    monkeypatch.setattr(suite, "CHECKS", checks)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--dump_to=/home/ada/dump --fast=true")
    monkeypatch.setenv("JAX_TOKEN", "ada")
    _, text, error = command("check", status=1)
    verdicts = [line.split()[:2] for line in text.split("\n\n")[1].splitlines()]
    assert verdicts == [
        ["FAILED", "first"],
        ["FAILED", "second"],
        ["skipped", "third"],
        ["ok", "last"],
    ]
    assert "OSError at tools/checks/suite.py" in text and "first, second" in error
    assert f"jax {jax.__version__}," in text and f"{jax.device_count()} x cpu" in text
    assert "--dump_to=PATH --fast=true" in text

    as_json = command("check", "--json", status=1).out
    assert json.loads(as_json)["checks"]["second"]["figures"] == {"error": None}
    assert "ada" not in text + as_json and "lovelace" not in text + as_json


@given(
    st.sampled_from(["/", "~/", "../", "gs://"]),
    st.lists(st.text("abé_-.1", max_size=4), max_size=3),
    st.sampled_from(["--to={} --on", "in {}: gone", "open('{}')", "({})", "{}"]),
)
def test_a_path_is_left_out_and_the_words_around_it_stay(root, folders, text):
    path = root + "/".join(["home", *folders, "ada"])
    assert without_paths(text.format(path)) == text.format("PATH")


def test_two_processes_pass_every_check_and_print_one_report():
    statuses, (first, second) = launch("tests.cli.test_check")
    assert statuses == [0, 0], first + second
    passed = [line.split()[1] for line in first.splitlines() if line.startswith("ok ")]
    assert passed == ["attention", "float32", "bfloat16", "devices", "speed", "resume"]
    assert "4 x cpu, in 2 process(es)" in first and "4 of 4 take rows" in first
    assert "peak is unknown" in first and "Versions" not in second


if __name__ == "__main__":
    workload.sizes_for_device = lambda: TINY
    sys.exit(main(["check"]))
