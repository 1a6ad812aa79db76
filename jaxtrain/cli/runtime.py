"""Process-wide JAX settings, made before JAX touches a device."""

import gc
import importlib.util
import logging
import os

from jaxtrain.cli import cpu, gpus
from jaxtrain.config.schema import Config
from jaxtrain.training.launchers import read_launch

logger = logging.getLogger(__name__)


def collect_garbage_rarely() -> None:
    """Raises the garbage collector's threshold: imports and tracing make many lasting objects."""
    gc.set_threshold(20_000)


def start_jax() -> None:
    """Turns the persistent compilation cache on, and joins the run's other processes, if any."""
    import jax

    from jaxtrain.cli.compiled import cache_programs
    from jaxtrain.training.distributed import init_distributed

    cache_programs()
    init_distributed()
    if jax.process_index() != 0:
        logging.getLogger("jaxtrain").setLevel(logging.ERROR)
    gpus.warn_of_a_wrong_installation(jax.default_backend())


def set_matmul_precision(config: Config) -> None:
    """Makes every product that names no precision of its own follow `train.precision`."""
    import jax

    if (wanted := config.train.matmul_precision) is None:
        return
    if (given := os.environ.get("JAX_DEFAULT_MATMUL_PRECISION", wanted)) != wanted:
        logger.warning(
            "JAX_DEFAULT_MATMUL_PRECISION=%s is not used, since train.precision is %s.",
            given,
            config.train.precision,
        )
    jax.config.update("jax_default_matmul_precision", wanted)


def tune_cpu(config: Config) -> Config:
    """Applies the CPU tuning if it is due, and gives the config with the device count used."""
    if not config.cpu.tune or not _will_use_cpu():
        return config
    cpu.keep_freed_memory()
    flags = os.environ.get("XLA_FLAGS", "")
    # Processes may share a machine's cores, so each keeps its one device.
    is_alone = read_launch(os.environ) is None
    if not is_alone or "JAX_NUM_CPU_DEVICES" in os.environ or "host_platform_device_count" in flags:
        return config
    sizes = list(config.mesh.model_dump().values())
    batch_size, accumulation = config.data.batch_size, config.train.accumulation or 1
    devices = config.cpu.devices
    if sizes != [-1, 1, 1]:
        fixed = config.mesh.fewest_devices
        devices = devices if devices and devices % fixed == 0 else min(fixed, cpu.usable_cores())
    elif devices is None or batch_size % (devices * accumulation):
        devices = cpu.pick_device_count(batch_size, accumulation, config.data.seq_len)
        if config.model.lora:  # Each device would hold its own copy of the frozen weights.
            devices = 1
    import jax

    try:
        jax.config.update("jax_num_cpu_devices", devices)
    except RuntimeError:  # The caller's own code has started JAX already.
        return config
    return config.changed(cpu={"devices": devices})


def may_use_gpu() -> bool:
    """Whether JAX has a plugin for GPUs that it is free to use. This does not start JAX."""
    return not _will_use_cpu() and importlib.util.find_spec("jax_plugins") is not None


def _will_use_cpu() -> bool:
    """Whether JAX will run on the CPU, found without starting it, as the tuning must come first."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0].strip() == "cpu"
    return not any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
