import pytest


@pytest.fixture(autouse=True, scope="module")
def unoptimized(quick_compilation):
    """All of the core's tests compile tiny programs."""
