"""Settings for the whole suite. They must be in place before JAX is imported."""

import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps tokens and compiled programs out of the developer's own cache."""
    os.environ["JAXTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
