import pytest


@pytest.fixture(autouse=True, scope="module")
def unoptimized(quick_compilation):
    """The examples' models are tiny."""
