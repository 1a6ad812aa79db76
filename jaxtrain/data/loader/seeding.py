"""Makes the draws of a user's data set, from the libraries' global generators, follow a seed."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator

import numpy as np

_one_at_a_time = threading.RLock()


def seed_globals(*entropy: int) -> None:
    """Seeds Python's generator, NumPy's, and PyTorch's if it has been imported."""
    seed = int(np.random.SeedSequence([part % 2**64 for part in entropy]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(seed)


@contextlib.contextmanager
def seeded(*entropy: int) -> Iterator[None]:
    """`seed_globals` for a while. Afterwards the generators go on from where they were."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    with _one_at_a_time:
        python, numpy = random.getstate(), np.random.get_state()
        torch = generator and generator.get_state()
        seed_globals(*entropy)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            if generator:
                generator.set_state(torch)
