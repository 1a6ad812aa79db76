"""The XLA flags under which a GPU repeats its results, as an exact resume needs."""

import os

from jaxtrain.errors import ConfigError

_FIXED_ORDER = "--xla_gpu_exclude_nondeterministic_ops"
_AUTOTUNING = "--xla_gpu_autotune_level"
_STORED_AUTOTUNING = "--xla_gpu_load_autotune_results_from"


def make_repeatable() -> None:
    """Adds the flags to `XLA_FLAGS`. Other devices than GPUs ignore them.

    Raises:
        ConfigError: if the user's own flags say otherwise, or XLA has read them already.
    """
    text = os.environ.get("XLA_FLAGS", "").strip()
    if text and not text.startswith("-"):
        raise ConfigError(
            f"train.deterministic adds to XLA_FLAGS, but that names a file: {text}. Put the flags "
            "themselves in XLA_FLAGS."
        )
    given, missing = _given_flags(), _missing_flags()
    for name, value in missing.items():
        if name in given:
            raise ConfigError(
                f"train.deterministic needs {name}={value}, but XLA_FLAGS has "
                f"{name}={given[name]}. Remove that, or set train.deterministic=false."
            )
    if missing and _gpu_has_started():
        raise ConfigError(
            "train.deterministic comes too late: your code has used a device already, perhaps on "
            f'import. Move that into a function, or add "{_spelled(missing)}" to XLA_FLAGS.'
        )
    os.environ["XLA_FLAGS"] = f"{text} {_spelled(missing)}".strip()
    import jax

    # XLA would take the kernels that an ordinary run has timed, which a fresh machine lacks.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def resume_caveat() -> str:
    """A sentence, after a space, if this process may not repeat an unbroken run's bits."""
    if not (missing := _missing_flags()) or not _gpu_has_started():
        return ""
    return (
        " The state and the batches are restored exactly, but a GPU's rounding varies from run to "
        "run. For runs that repeat, set train.deterministic=true; from Python, add "
        f'"{_spelled(missing)}" to XLA_FLAGS.'
    )


def _given_flags() -> dict[str, str]:
    """Each flag's last value, with XLA's other ways to turn `_FIXED_ORDER` on as `true`."""
    flags = {}
    for word in os.environ.get("XLA_FLAGS", "").split():
        name, _, value = word.partition("=")
        is_on = name == _FIXED_ORDER and value.lower() in ("", "1", "true")
        flags[name] = "true" if is_on else value
    return flags


def _missing_flags() -> dict[str, str]:
    given, needed = _given_flags(), {_FIXED_ORDER: "true"}
    if _STORED_AUTOTUNING not in given:
        # Autotuning picks kernels by timing, so two processes may pick two that round differently.
        needed[_AUTOTUNING] = "0"
    return {name: value for name, value in needed.items() if given.get(name) != value}


def _spelled(flags: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in flags.items())


def _gpu_has_started() -> bool:
    import jax
    from jax._src import xla_bridge  # Any public way to ask would start the devices.

    return xla_bridge.backends_are_initialized() and jax.default_backend() == "gpu"
