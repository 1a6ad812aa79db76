"""What each launcher's environment is taken to mean. Nothing here opens a socket."""

import os

import pytest

from jaxtrain.errors import ConfigError
from jaxtrain.training.distributed import launcher_options

TWO = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "2900"}


@pytest.fixture
def options(monkeypatch):
    def read(**variables):
        monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": "cpu", **variables})
        return launcher_options()

    return read


def test_one_process_joins_nothing(options):
    assert options() is options(WORLD_SIZE="1") is options(SLURM_NTASKS="8") is None


def test_loopback_is_not_exposed_and_no_cluster_is_probed(options):
    assert options(**TWO) == {
        "coordinator_address": "127.0.0.1:2900",
        "coordinator_bind_address": "127.0.0.1:2900",
        "num_processes": 2,
        "process_id": 1,
        "cluster_detection_method": "deactivate",
    }


def test_torchrun_keeps_its_own_port_and_chooses_the_gpu(options):
    found = options(**TWO, TORCHELASTIC_RUN_ID="x", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert (found["coordinator_address"], found["local_device_ids"]) == ("127.0.0.1:2901", [1])


def test_srun_is_left_to_jax(options):
    assert options(SLURM_STEP_NUM_TASKS="8") == {"cluster_detection_method": "slurm"}


@pytest.mark.parametrize(
    "name, value", [("RANK", "2"), ("RANK", "x"), ("MASTER_ADDR", ""), ("MASTER_PORT", "")]
)
def test_a_wrong_variable_is_named(options, name, value):
    with pytest.raises(ConfigError, match=name):
        options(**{**TWO, name: value})
