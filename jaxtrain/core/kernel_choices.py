"""Which attention kernel serves each shape: one answer for all hosts, kept in checkpoints.

A model chooses while it is being traced, where no argument of a trainer reaches it. So the answers
belong to the process, as JAX's compiled programs do.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax._src import distributed

kept: dict[str, str] = {}
"""The kernel's name for each shape, as chosen in this process or read from a checkpoint."""

_deterministic = False
_REPEATABLE_XLA = re.compile(
    r"--xla_gpu_(exclude_nondeterministic|deterministic)_ops(=true|=1|\s|$)", re.IGNORECASE
)
_LOOKUP_MILLISECONDS = 60_000


def begin_run(*, deterministic: bool) -> None:
    """Forgets what earlier runs in this process chose, perhaps by timing."""
    global _deterministic
    _deterministic = deterministic
    if kept:
        kept.clear()
        jax.clear_caches()


def is_deterministic() -> bool:
    """Whether the run asked for repeatable results, in its config or with XLA's own flag."""
    return _deterministic or bool(_REPEATABLE_XLA.search(os.environ.get("XLA_FLAGS", "")))


def may_time() -> bool:
    """Whether kernels may be chosen by timing: if the run allows it, and all hosts can agree."""
    return not is_deterministic() and (jax.process_count() == 1 or _coordinator() is not None)


def restore(stored: Mapping[str, str]) -> None:
    """Adopts the kernels that a checkpoint names."""
    if any(kept.get(shape, name) != name for shape, name in stored.items()):
        jax.clear_caches()  # Steps that are compiled already hold another kernel.
    kept.update(stored)


def first_proposal(question: str, proposal: str) -> str:
    """The answer of whichever host got to `question` first.

    This uses the coordinator's key-value store. A collective would hang on any function that only
    one host traces, such as a hook that scores a model on the main process.
    """
    if (coordinator := _coordinator()) is None:
        return proposal
    key = "jaxtrain/kernels/" + question.replace("/", ":")
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host has answered.
        coordinator.key_value_set(key, proposal)
    return coordinator.blocking_key_value_get(key, _LOOKUP_MILLISECONDS)


def _coordinator() -> Any:
    """The client of JAX's distributed service, or None. Orbax uses the same private name."""
    return distributed.global_state.client
