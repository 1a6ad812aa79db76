"""What a launcher's environment means: the address to meet at, the rank, and the devices.

Nothing here reads the machine or imports JAX.
"""

import dataclasses
import re
import zlib
from collections.abc import Mapping

from jaxtrain.errors import ConfigError

Environment = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Launch:
    """One process's place among several. On a TPU pod all is None: the pod itself knows.

    Attributes:
        host, port: where process 0 listens.
        devices: its GPUs, numbered among the visible ones; None for all of those.
    """

    host: str | None = None
    port: int | None = None
    process_count: int | None = None
    rank: int | None = None
    devices: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """The variables in which a launcher gives the ranks and their counts, overall and by node."""

    count: str
    rank: str
    local_count: str
    local_rank: str


_TORCH = _Launcher("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
)
_PMI = _Launcher("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")
# A batch script's own shell has SLURM_NTASKS too, but only `srun` starts a step's tasks.
_SLURM = _Launcher(
    "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"
)
_JOB_NAMES = ("SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


def read_launch(env: Environment, has_tpu: bool = False) -> Launch | None:
    """This process's place in the run, or None if it is alone."""
    launcher = _innermost_launcher(env)
    if launcher is None:
        return Launch() if has_tpu and not _is_single_tpu_host(env) else None
    count = whole_number(env, launcher.count)
    if count <= 1:
        return None
    rank = whole_number(env, launcher.rank)
    if rank >= count:
        raise ConfigError(
            f"{launcher.count} is {count}, so {launcher.rank} (now {rank}) must be from 0 to "
            f"{count - 1}."
        )
    local_count = _processes_on_node(env, launcher)
    host = _host(env, launcher, is_one_node=local_count == count)
    return Launch(host, _port(env, launcher), count, rank, _devices(env, launcher, local_count))


def whole_number(env: Environment, name: str, default: int | None = None) -> int:
    """The variable `name`, which must be set if there is no default."""
    text = env.get(name, str(default)).strip()
    if not text.isdecimal():
        found = f"is {text!r}" if name in env else "is not set"
        raise ConfigError(f"The environment variable {name} {found}. It must be a whole number.")
    return int(text)


def _innermost_launcher(env: Environment) -> _Launcher | None:
    """The launcher that started this process, where one has started another, as `srun` may."""
    outer = None
    if _OPEN_MPI.count in env:
        outer = _OPEN_MPI
    elif _PMI.count in env and (_PMI.local_rank in env or _SLURM.count not in env):
        outer = _PMI  # `srun --mpi=pmi2` sets PMI_SIZE too, but no local rank.
    elif whole_number(env, _SLURM.count, 1) > 1:
        outer = _SLURM
    if _TORCH.count not in env:
        return outer
    count = whole_number(env, _TORCH.count)
    if outer is None or count == 1 or "TORCHELASTIC_RUN_ID" in env:
        return _TORCH
    # What a batch script exports is the same in every task, so its RANK cannot be theirs.
    has_own_ranks = _TORCH.rank in env and count != whole_number(env, outer.count)
    return _TORCH if has_own_ranks else outer


def _processes_on_node(env: Environment, launcher: _Launcher) -> int | None:
    if launcher.local_count not in env:
        return None
    if launcher is not _SLURM:
        return whole_number(env, launcher.local_count)
    node = whole_number(env, "SLURM_NODEID", 0)
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", env[launcher.local_count]):  # 2(x3),1
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def _host(env: Environment, launcher: _Launcher, is_one_node: bool) -> str:
    given = env.get("MASTER_ADDR") or env.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")[0]
    if given:
        return "127.0.0.1" if given == "localhost" else given.strip("[]")
    if is_one_node:
        return "127.0.0.1"
    nodes = env.get("SLURM_STEP_NODELIST" if launcher is _SLURM else "SLURM_JOB_NODELIST")
    if nodes and launcher is not _TORCH:
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12],other
    if mpirun := re.search(r"tcp://([^,:]+)", env.get("OMPI_MCA_orte_hnp_uri", "")):
        return mpirun[1]
    raise ConfigError(
        f"{launcher.count} is {env[launcher.count]}, but nothing says where the processes meet. "
        "Set MASTER_ADDR to process 0's host, in every process."
    )


def _port(env: Environment, launcher: _Launcher) -> int:
    if "JAXTRAIN_PORT" in env:
        return whole_number(env, "JAXTRAIN_PORT")
    if "MASTER_PORT" in env or launcher is _TORCH:
        port = whole_number(env, "MASTER_PORT")
        return port + 1 if "TORCHELASTIC_RUN_ID" in env else port  # torchrun's store has that one.
    if given := re.search(r":(\d+)$", env.get("JAX_COORDINATOR_ADDRESS", "")):
        return int(given[1])
    # Jobs and steps that share a node get other ports, above those that Linux hands out itself.
    names = (*_JOB_NAMES, "SLURM_STEP_ID") if launcher is _SLURM else _JOB_NAMES
    job = ascii([env.get(name) for name in names]).encode()
    return whole_number(env, "JAX_COORDINATOR_PORT", 61440 + zlib.crc32(job) % 4096)


def _devices(
    env: Environment, launcher: _Launcher, local_count: int | None
) -> tuple[int, ...] | None:
    if chosen := env.get("JAX_LOCAL_DEVICE_IDS"):
        if not all(part.strip().isdecimal() for part in chosen.split(",")):
            raise ConfigError(f"JAX_LOCAL_DEVICE_IDS is {chosen!r}. Write it as in 0,1.")
        return tuple(map(int, chosen.split(",")))
    if local_count == 1 or launcher.local_rank not in env:
        return None
    if launcher is _SLURM and _slurm_binds_gpus(env):
        return None
    local_rank = whole_number(env, launcher.local_rank)
    visible = env.get("CUDA_VISIBLE_DEVICES", env.get("ROCR_VISIBLE_DEVICES"))
    if visible is None:
        return (local_rank,)
    cards = len(visible.split(","))
    if cards == 1 or cards < (local_count or local_rank + 1):
        return None  # Too few to be the whole node's, so they were chosen for this process.
    share = cards // local_count if local_count and launcher is not _TORCH else 1
    return tuple(range(local_rank * share, (local_rank + 1) * share))


def _slurm_binds_gpus(env: Environment) -> bool:
    """Whether each task sees only GPUs of its own."""
    if binding := env.get("SLURM_GPU_BIND"):
        return not any(shared in binding for shared in ("none", "closest"))
    return "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def _is_single_tpu_host(env: Environment) -> bool:
    """Whether the environment shows that this TPU host is in no pod."""
    if whole_number(env, "MEGASCALE_NUM_SLICES", 1) > 1:
        return False
    if hosts := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
        return "," not in hosts  # Kaggle has "local" there.
    if bounds := env.get("TPU_PROCESS_BOUNDS") or env.get("TPU_HOST_BOUNDS"):
        return bounds == "1,1,1"
    is_small = env.get("TPU_ACCELERATOR_TYPE", "").endswith(("-1", "-4", "-8"))
    return is_small or "TPU_SKIP_MDS_QUERY" in env
