"""Joins the processes of a run, before JAX touches a device."""

import importlib.util
import ipaddress
import os
import signal
import threading
from pathlib import Path
from typing import Any

import jax

from jaxtrain.training.launchers import Launch, read_launch, whole_number


def init_distributed() -> None:
    """Joins the other processes that a launcher has started; alone, does nothing.

    They are found through the variables of `torchrun`, `srun` or `mpirun`, or through a TPU pod.
    When one process dies, the others exit within `JAXTRAIN_TIMEOUT` seconds, by default 60.
    """
    launch = read_launch(os.environ, _has_tpu())
    if launch is None:
        return
    if not _has_tpu():
        _autotune_alone()
    if jax.distributed.is_initialized():
        return
    timeout = whole_number(os.environ, "JAXTRAIN_TIMEOUT", 60)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        **jax_options(launch), heartbeat_timeout_seconds=timeout, shutdown_timeout_seconds=timeout
    )
    if on_sigterm is not None and threading.current_thread() is threading.main_thread():
        # JAX has put in a handler that only takes note, so nothing could end the start-up.
        signal.signal(signal.SIGTERM, on_sigterm)
    if launch.host and _is_loopback(launch.host):
        _keep_cpu_traffic_on(launch.host)
    if jax.default_backend() == "cpu":
        # Only process 0 fills the cache, and on a CPU its cached program deadlocks with the
        # others' freshly compiled ones.
        jax.config.update("jax_enable_compilation_cache", False)


def jax_options(launch: Launch) -> dict[str, Any]:
    """The arguments of `jax.distributed.initialize`."""
    if launch.host is None:
        return {}
    host = f"[{launch.host}]" if ":" in launch.host else launch.host
    options: dict[str, Any] = {
        "coordinator_address": f"{host}:{launch.port}",
        "num_processes": launch.process_count,
        "process_id": launch.rank,
        # Detection would query a cloud's metadata server even though the address is known.
        "cluster_detection_method": "deactivate",
    }
    if _is_loopback(launch.host):  # JAX would otherwise listen on every interface.
        options["coordinator_bind_address"] = options["coordinator_address"]
    if launch.devices is not None:
        options["local_device_ids"] = list(launch.devices)
    return options


def _autotune_alone() -> None:
    """Turns off XLA's sharing of kernel timing between GPU processes, which wait for it.

    One that finds its program in a cache never does its share, nor do those that do not compile
    that program at all. The flag is the process's, since this holds for every compiled function.
    """
    flags, name = os.environ.get("XLA_FLAGS", "").strip(), "--xla_gpu_shard_autotuning"
    if name not in flags and flags[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} {name}=false".strip()
    elif f"{name}=false" not in flags:  # The user's flags, perhaps in a file, may ask for sharing.
        jax.config.update("jax_enable_compilation_cache", False)


def _has_tpu() -> bool:
    has_chip = any(Path("/dev").glob("accel[0-9]*")) or Path("/dev/vfio/0").exists()
    is_wanted = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    return has_chip and is_wanted and importlib.util.find_spec("libtpu") is not None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _keep_cpu_traffic_on(host: str) -> None:
    """Binds Gloo to `host`. It would listen on the machine's own name, and JAX has no setting."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def client() -> Any:
        peers: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(peers, hostname=host))

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)
