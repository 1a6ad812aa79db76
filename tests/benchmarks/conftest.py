import sys

import pytest


@pytest.fixture(autouse=True)
def one_torch_thread():
    """PyTorch's threads spin, which is very slow on cores that other tests are using."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
