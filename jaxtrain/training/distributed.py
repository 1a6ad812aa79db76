"""Joins the processes of a run, before JAX touches a device."""

import importlib.util
import ipaddress
import os
from pathlib import Path
from typing import Any

import jax

from jaxtrain.errors import ConfigError


def init_distributed() -> None:
    """Joins the other processes that a launcher has started; alone, does nothing.

    They are found through `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, as `torchrun`
    sets them, or else through SLURM or a TPU pod. `LOCAL_RANK` chooses this process's GPU. When
    one process dies, the others exit within `JAXTRAIN_TIMEOUT` seconds, by default 60.
    """
    options = launcher_options()
    if options is None or jax.distributed.is_initialized():
        return
    timeout = _number("JAXTRAIN_TIMEOUT", 60)
    jax.distributed.initialize(
        **options, heartbeat_timeout_seconds=timeout, shutdown_timeout_seconds=timeout
    )
    if "coordinator_bind_address" in options:
        _keep_cpu_traffic_on(options["coordinator_bind_address"].rpartition(":")[0].strip("[]"))
    if jax.default_backend() == "cpu":
        # Only process 0 fills the cache, and on a CPU its cached program deadlocks with the
        # others' freshly compiled ones.
        jax.config.update("jax_enable_compilation_cache", False)


def launcher_options() -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize` that the environment calls for, if any."""
    if "WORLD_SIZE" in os.environ:
        return _from_variables() if _number("WORLD_SIZE") > 1 else None
    # A batch script's own shell has SLURM_NTASKS too, but only `srun` starts a step's tasks.
    if _number("SLURM_STEP_NUM_TASKS", 1) > 1:
        return {"cluster_detection_method": "slurm"}
    has_tpu = any(Path("/dev").glob("accel[0-9]*")) or Path("/dev/vfio/0").exists()
    wants_tpu = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    return {} if has_tpu and wants_tpu and importlib.util.find_spec("libtpu") else None


def _from_variables() -> dict[str, Any]:
    count, rank, port = _number("WORLD_SIZE"), _number("RANK"), _number("MASTER_PORT")
    host = os.environ.get("MASTER_ADDR", "").strip("[]")
    if not host or rank >= count:
        raise ConfigError(
            f"WORLD_SIZE is {count}, so MASTER_ADDR (now {host!r}) must name process 0's host, "
            f"and RANK (now {rank}) must be from 0 to {count - 1}."
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's own store listens on MASTER_PORT.
        port += 1
    host = "127.0.0.1" if host == "localhost" else host
    address = f"{f'[{host}]' if ':' in host else host}:{_number('JAXTRAIN_PORT', port)}"
    options = {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": rank,
        # Detection would query a cloud's metadata server even though the address is known.
        "cluster_detection_method": "deactivate",
    }
    if _is_loopback(host):  # JAX would otherwise listen on every interface.
        options["coordinator_bind_address"] = address
    if "LOCAL_RANK" in os.environ and os.environ.get("LOCAL_WORLD_SIZE") != "1":
        options["local_device_ids"] = [_number("LOCAL_RANK")]
    return options


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _keep_cpu_traffic_on(host: str) -> None:
    """Gloo listens on the address of the machine's name, and JAX has no public way to choose."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def client() -> Any:
        peers: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(peers, hostname=host))

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, str(default)).strip()
    if not text.isdecimal():
        found = f"is {text!r}" if name in os.environ else "is not set"
        raise ConfigError(f"The environment variable {name} {found}. It must be a whole number.")
    return int(text)
