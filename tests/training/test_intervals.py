import pytest

from jaxtrain.errors import ConfigError
from jaxtrain.intervals import Interval


def test_steps_epochs_and_whole_floats_are_read():
    assert Interval.parse([1e3, " 2 Epochs", "5 steps", 0], "every") == Interval((1000, 5), (2,))


@pytest.mark.parametrize("every", [-1, 2.5, True, "1.0", "hourly", 10**12, float("inf"), [[1]]])
def test_anything_else_is_refused_by_name(every):
    with pytest.raises(ConfigError, match=r"log_every is .* or 0 for never"):
        Interval.parse(every, "log_every")
