"""Times one training step of the same model in jaxtrain and in PyTorch, on the CPU.

    python -m benchmarks.step_time [--batch-size 4] [--seq-len 512] [--rounds 15]

Each side lives in a process of its own. They take turns, a few steps at a time, so that a slow
spell on the machine falls on both. Frameworks are imported inside the functions that need them,
so that a side's peak memory is its own.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import time
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from jaxtrain.cli import cpu

SIDES = ("jaxtrain", "pytorch", "pytorch-compiled")
OPTIMIZER: dict[str, Any] = {
    "lr": 5e-5,
    "weight_decay": 0.01,
    "betas": (0.9, 0.999),
    "clip_norm": 0.5,
}

# Trains on a batch and returns its loss, which may still be on its way.
Step = Callable[[Mapping[str, np.ndarray]], Any]

# In a side's own process, what `_start` prepared for `_time`.
_worker = types.SimpleNamespace()


def named_weights(model: Any) -> dict[str, np.ndarray]:
    """An NNX module's parameters by dotted path, as `TorchTransformer` takes them."""
    from flax import nnx

    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): np.array(value[...]) for path, value in flat}


def _novel_model(args: argparse.Namespace) -> Any:
    import jax

    from jaxtrain.models.transformer import Transformer, TransformerConfig

    config = TransformerConfig(
        vocab_size=args.vocab_size,
        max_len=args.seq_len,
        d_model=args.d_model,
        num_heads=args.num_heads,
        num_layers=args.num_layers,
        d_ff=args.d_ff,
        dropout=args.dropout,
        positions="learned",
        norm="layernorm",
        activation="gelu",
        bias=True,
        tie_embeddings=False,
    )
    return jax.jit(lambda key: Transformer(config, key))(jax.random.key(0))


def _jaxtrain_step(args: argparse.Namespace) -> tuple[Step, tuple]:
    """The step as the command line tunes it, and the model in a form that needs no JAX."""
    import jax

    devices = args.devices or cpu.pick_device_count(args.batch_size, args.accumulation or 1)
    accumulation = args.accumulation or cpu.pick_accumulation(
        args.batch_size, args.seq_len, devices
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)

    from jaxtrain.core.compile import make_train_step
    from jaxtrain.core.optimizers import optimizer
    from jaxtrain.core.sharding import make_mesh, shard_state
    from jaxtrain.core.state import TrainState
    from jaxtrain.models.lm_loss import language_model_loss

    model, mesh = _novel_model(args), make_mesh()
    tx = optimizer("adamw", schedule="constant", decay_on="matrices", **OPTIMIZER)
    state = shard_state(TrainState.create(model, tx), mesh)
    compiled = make_train_step(language_model_loss, accumulation=accumulation, mesh=mesh)

    def step(batch: Mapping[str, np.ndarray]) -> Any:
        nonlocal state
        state, metrics = compiled(state, batch)
        return metrics["loss"]

    config = types.SimpleNamespace(
        **dataclasses.asdict(model.config),
        kv_heads=model.config.kv_heads,
        head_width=model.config.head_width,
    )
    return step, (config, named_weights(model))


def _start(side: str, args: argparse.Namespace, model: tuple) -> tuple[tuple, dict[str, float]]:
    """Builds a side and takes its first step. jaxtrain makes the model that the others get."""
    if side == "jaxtrain":
        _worker.step, model = _jaxtrain_step(args)
    else:
        import torch

        from benchmarks.torch_model import TorchTransformer, make_torch_step

        torch.manual_seed(0)
        torch.set_num_threads(cpu.usable_cores())
        compiled = side == "pytorch-compiled"
        _worker.step = make_torch_step(TorchTransformer(*model), compiled=compiled, **OPTIMIZER)
    shape = args.batch_size, args.seq_len
    tokens = np.random.default_rng(0).integers(args.vocab_size, size=(2, *shape), dtype=np.int32)
    _worker.batch = {"inputs": tokens[0], "targets": tokens[1], "mask": np.ones(shape, bool)}
    return model, {"first_step_s": _time(1)["ms"] / 1000}


def _time(steps: int) -> dict[str, float]:
    start = time.perf_counter()
    loss = float([_worker.step(_worker.batch) for _ in range(steps)][-1])
    return {"ms": 1000 * (time.perf_counter() - start) / steps, "loss": loss, "peak_mb": _peak_mb()}


def _peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 * (1 if sys.platform == "darwin" else 1024)


def measure(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Each side's step time (median and quartiles), first step, last loss and peak memory."""
    spawn = multiprocessing.get_context("spawn")
    tune = functools.partial(cpu.keep_freed_memory, args.keep_mb) if args.keep_mb else None
    results: dict[str, dict[str, float]] = {}
    rounds: dict[str, list[dict[str, float]]] = {side: [] for side in ("jaxtrain", *args.against)}
    with ExitStack() as stack:
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn, tune)) for side in rounds}
        model: tuple = ()
        for side, pool in pools.items():
            model, results[side] = pool.submit(_start, side, args, model).result()
        for _ in range(args.rounds):
            for side, pool in pools.items():
                rounds[side].append(pool.submit(_time, args.steps).result())
    for side, samples in rounds.items():
        low, median, high = statistics.quantiles([s["ms"] for s in samples], method="inclusive")
        results[side] |= samples[-1] | {"ms": median, "ms_low": low, "ms_high": high}
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (
        ("batch-size", 4),
        ("seq-len", 512),
        ("vocab-size", 8000),
        ("d-model", 128),
        ("num-heads", 4),
        ("num-layers", 4),
        ("d-ff", 512),
        ("dropout", 0.1),
        ("rounds", 15),
    ):
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"({default})")
    parser.add_argument("--steps", type=int, default=3, help="steps in each side's turn (3)")
    parser.add_argument("--devices", type=int, help="XLA CPU devices (automatic)")
    parser.add_argument("--accumulation", type=int, help="jaxtrain's microbatches (automatic)")
    parser.add_argument("--against", nargs="*", choices=SIDES[1:], default=["pytorch"])
    parser.add_argument(
        "--keep-mb",
        type=int,
        default=cpu.LARGEST_KEPT_MB,
        help="the largest freed block that glibc keeps, on every side; 0 leaves it untuned",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    args = parser.parse_args(argv)
    if args.rounds < 2 or args.steps < 1:
        parser.error("--rounds must be 2 or more, and --steps 1 or more")

    load = os.getloadavg()[0]
    results = measure(args)
    if args.json:
        print(json.dumps(results))
        return
    print(f"{args.batch_size} x {args.seq_len}, {cpu.usable_cores()} cores, load {load:.1f} before")
    print("| Side | ms a step | Quartiles | Time / jaxtrain's | First step, s | Peak MB | Loss |")
    print("|---|---|---|---|---|---|---|")
    for side, r in results.items():
        print(
            f"| {side} | {r['ms']:.1f} | {r['ms_low']:.1f} to {r['ms_high']:.1f} "
            f"| {r['ms'] / results['jaxtrain']['ms']:.2f} | {r['first_step_s']:.1f} "
            f"| {r['peak_mb']:.0f} | {r['loss']:.3f} |"
        )


if __name__ == "__main__":
    main()
