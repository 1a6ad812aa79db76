"""What each launcher's environment is taken to mean. Nothing here opens a socket."""

import pytest

from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.diagnostics import known_peak_tflops
from jaxtrain.training.distributed import jax_options
from jaxtrain.training.launchers import Launch, read_launch

EIGHT = "CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7"
BY_HAND = "WORLD_SIZE=16 RANK=11 MASTER_ADDR=head MASTER_PORT=2900"
TORCHRUN = f"{BY_HAND} TORCHELASTIC_RUN_ID=x LOCAL_RANK=3 LOCAL_WORLD_SIZE=8"
HOST = "127.0.0.1"


def srun(per_node, rank, nodes=2):
    return (
        f"SLURM_JOB_ID=7 SLURM_STEP_NODELIST=gpu[07-09,12],other SLURM_PROCID={rank} "
        f"SLURM_STEP_NUM_TASKS={nodes * per_node} SLURM_STEP_TASKS_PER_NODE={per_node}(x{nodes}) "
        f"SLURM_NODEID={rank // per_node} SLURM_LOCALID={rank % per_node}"
    )


def open_mpi(count, rank, per_node):
    return (
        f"OMPI_COMM_WORLD_SIZE={count} OMPI_COMM_WORLD_RANK={rank} "
        f"OMPI_COMM_WORLD_LOCAL_SIZE={per_node} OMPI_COMM_WORLD_LOCAL_RANK={rank % per_node}"
    )


def read(variables, **machine):
    return read_launch(dict(pair.split("=", 1) for pair in variables.split()), **machine)


# The environment, and the host, the number of processes, the rank and the devices.
TABLE = {
    "by hand": (BY_HAND, "head", 16, 11, None),
    "torchrun": (TORCHRUN, "head", 16, 11, (3,)),
    "torchrun, all cards listed": (f"{TORCHRUN} {EIGHT}", "head", 16, 11, (3,)),
    "torchrun, one a node": (f"{TORCHRUN} LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", "head", 16, 11, None),
    "torchrun under srun": (f"{srun(1, 1)} {TORCHRUN} {EIGHT}", "head", 16, 11, (3,)),
    "a card of its own": (f"{BY_HAND} LOCAL_RANK=3 CUDA_VISIBLE_DEVICES=3", "head", 16, 11, None),
    "two cards of its own": (f"{TORCHRUN} CUDA_VISIBLE_DEVICES=6,7", "head", 16, 11, None),
    "the user's devices": (f"{TORCHRUN} JAX_LOCAL_DEVICE_IDS=4,5", "head", 16, 11, (4, 5)),
    "srun, the user's devices": (f"{srun(1, 1)} JAX_LOCAL_DEVICE_IDS=2", "gpu07", 2, 1, (2,)),
    "srun, a task a node": (f"{srun(1, 1)} {EIGHT}", "gpu07", 2, 1, None),
    "srun, a task a card": (f"{srun(8, 11)} {EIGHT}", "gpu07", 16, 11, (3,)),
    "srun, two tasks a node": (f"{srun(2, 3)} {EIGHT}", "gpu07", 4, 3, (4, 5, 6, 7)),
    "srun, --gpus-per-task=1": (f"{srun(8, 11)} CUDA_VISIBLE_DEVICES=0", "gpu07", 16, 11, None),
    "srun, --gpus-per-task=4": (
        f"{srun(2, 3)} SLURM_GPUS_PER_TASK=4 CUDA_VISIBLE_DEVICES=0,1,2,3",
        *("gpu07", 4, 3, None),
    ),
    "srun, --gpu-bind=none": (
        f"{srun(8, 11)} SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none {EIGHT}",
        *("gpu07", 16, 11, (3,)),
    ),
    "srun, uneven nodes": (
        f"{srun(2, 4, 3)} SLURM_STEP_NUM_TASKS=5 SLURM_STEP_TASKS_PER_NODE=2(x2),1 {EIGHT}",
        *("gpu07", 5, 4, None),
    ),
    "srun, one node": (srun(2, 1, nodes=1), HOST, 2, 1, (1,)),
    "srun, plain names": (f"{srun(1, 1)} SLURM_STEP_NODELIST=a-1,b[2-3]", "a-1", 2, 1, None),
    "srun --mpi=pmi2": (f"{srun(8, 11)} PMI_SIZE=16 PMI_RANK=11", "gpu07", 16, 11, (3,)),
    "WORLD_SIZE before srun": (f"WORLD_SIZE=16 {srun(8, 11)}", "gpu07", 16, 11, (3,)),
    "WORLD_SIZE that counts cards": (f"WORLD_SIZE=16 {srun(1, 1)}", "gpu07", 2, 1, None),
    "RANK before srun": (f"{BY_HAND} RANK=0 LOCAL_RANK=0 {srun(8, 11)}", "head", 16, 11, (3,)),
    "Open MPI, one node": (open_mpi(4, 2, 4), HOST, 4, 2, (2,)),
    "Open MPI, two nodes": (f"{open_mpi(8, 6, 4)} MASTER_ADDR=head", "head", 8, 6, (2,)),
    "Open MPI 4": (
        f"{open_mpi(2, 1, 1)} OMPI_MCA_orte_hnp_uri=15.0;tcp://192.0.2.1,192.0.2.2:34911",
        *("192.0.2.1", 2, 1, None),
    ),
    "Open MPI in a SLURM job": (
        f"{srun(1, 1)} SLURM_JOB_NODELIST=n[1-2] {open_mpi(8, 6, 4)}",
        *("n1", 8, 6, (2,)),
    ),
    "PMI": ("PMI_SIZE=4 PMI_RANK=3 MPI_LOCALNRANKS=4 MPI_LOCALRANKID=3", HOST, 4, 3, (3,)),
}


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_the_environment_gives_the_host_the_rank_and_the_devices(row):
    found = read(row[0])
    assert (found.host, found.process_count, found.rank, found.devices) == row[1:]


@pytest.mark.parametrize("per_node", [1, 2, 4, 8])
def test_the_tasks_of_a_step_meet_at_one_port_and_use_every_card_once(per_node):
    tasks = [read(f"{srun(per_node, rank)} {EIGHT}") for rank in range(2 * per_node)]
    assert len({(task.host, task.port) for task in tasks}) == 1
    cards = [card for task in tasks for card in task.devices or range(8)]
    assert cards == [*range(8), *range(8)]


@pytest.mark.parametrize(
    ("variables", "port"),
    [
        (BY_HAND, 2900),
        (TORCHRUN, 2901),
        (f"{TORCHRUN} JAXTRAIN_PORT=5", 5),
        (f"{srun(1, 1)} MASTER_PORT=6", 6),
        (f"{srun(1, 1)} JAX_COORDINATOR_PORT=7", 7),
        (f"{srun(1, 1)} JAX_COORDINATOR_ADDRESS=head:8", 8),
    ],
)
def test_a_port_that_is_given_is_used(variables, port):
    assert read(variables).port == port


def test_other_jobs_and_steps_get_other_ports():
    others = ("", "SLURM_JOB_ID=8", "SLURM_STEP_ID=1")
    assert len({read(f"{srun(1, 1)} {other}").port for other in others}) == 3


@pytest.mark.parametrize(
    "variables",
    ["", "WORLD_SIZE=1", "SLURM_NTASKS=8", srun(1, 0, nodes=1), f"{srun(8, 3)} WORLD_SIZE=1"],
)
def test_one_process_joins_nothing(variables):
    assert read(variables) is None


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ("TPU_PROCESS_ADDRESSES=local", False),  # Kaggle.
        ("TPU_WORKER_HOSTNAMES=localhost", False),
        ("TPU_PROCESS_BOUNDS=1,1,1", False),
        ("TPU_ACCELERATOR_TYPE=v4-8", False),
        ("TPU_SKIP_MDS_QUERY=1", False),
        ("TPU_WORKER_HOSTNAMES=a,b TPU_SKIP_MDS_QUERY=1", True),
        ("TPU_WORKER_HOSTNAMES=a MEGASCALE_NUM_SLICES=2", True),
        ("TPU_ACCELERATOR_TYPE=v4-128", True),
        ("", True),
    ],
)
def test_a_single_tpu_host_joins_nothing(variables, joins):
    assert read(variables, has_tpu=True) == (Launch() if joins else None)


@pytest.mark.parametrize(
    "wrong", ["RANK=16", "RANK=x", "MASTER_ADDR=", "MASTER_PORT=", "JAX_LOCAL_DEVICE_IDS=a"]
)
def test_a_wrong_variable_is_named(wrong):
    with pytest.raises(ConfigError, match=wrong.partition("=")[0]):
        read(f"{BY_HAND} {wrong}")


def test_mpirun_on_several_nodes_asks_for_the_address_that_it_lacks():
    with pytest.raises(ConfigError, match="Set MASTER_ADDR"):
        read(open_mpi(8, 6, 4))


@pytest.mark.parametrize(("host", "address"), [("localhost", HOST), ("::1", "[::1]")])
def test_loopback_is_not_exposed_and_no_cluster_is_probed(host, address):
    assert jax_options(read(f"{TORCHRUN} MASTER_ADDR={host}")) == {
        "coordinator_address": f"{address}:2901",
        "coordinator_bind_address": f"{address}:2901",
        "num_processes": 16,
        "process_id": 11,
        "local_device_ids": [3],
        "cluster_detection_method": "deactivate",
    }


@pytest.mark.parametrize(
    ("kind", "peak"),
    [
        ("TPU v5e", 197),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v4", 275),
        ("TPU v4 lite", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 80GB HBM3", 989),
    ],
)
def test_a_chip_has_its_own_peak_or_none(kind, peak):
    assert known_peak_tflops(kind) == peak
