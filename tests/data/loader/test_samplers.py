import itertools
import random

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.data.loader.samplers import BalancedSampler, RandomSampler, RoundRobinSampler
from jaxtrain.data.loader.sources import ConcatSource

SAMPLERS = [BalancedSampler, RoundRobinSampler, RandomSampler]
SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=6).map(
    lambda sizes: {f"t{i}": size for i, size in enumerate(sizes)}
)


def drawn(sampler, steps):
    """The (task, row) pairs of some steps, in order."""
    return [
        pair for step in steps for pair in map(tuple, np.transpose(sampler.draw(step)).tolist())
    ]


def counts(sampler, step):
    return np.bincount(sampler.draw(step)[0], minlength=len(sampler.sizes)).tolist()


def test_unequal_tasks_fill_every_batch_equally():
    halves = BalancedSampler({"a": 900, "b": 100}, 32)
    thirds = BalancedSampler({"a": 5, "b": 200, "c": 20_000}, 30)
    for step in [*range(70), 10**9]:
        assert counts(halves, step) == [16, 16]
        assert counts(thirds, step) == [10, 10, 10]


def test_more_tasks_than_rows_all_get_their_turn():
    sampler = BalancedSampler({str(i): 10 for i in range(50)}, 2)
    assert np.sum([counts(sampler, step) for step in range(100)], axis=0).tolist() == [4] * 50


def test_each_half_of_a_batch_holds_the_mixture():
    tasks, _ = BalancedSampler({"a": 99, "b": 99}, 16, weights={"a": 3}).draw(0)
    assert tasks[:8].sum() == tasks[8:].sum() == 2


@given(SIZES, st.integers(1, 9), st.booleans(), st.integers(1, 30), st.sampled_from(SAMPLERS[:2]))
def test_every_row_is_seen_before_any_is_seen_again(sizes, batch_size, drop_last, change, kind):
    sizes["last"] = 9
    options = {"weights": {"t0": {0: 1, change: 0, change + 3: 2.5}}}
    options = options if kind is BalancedSampler else {}
    pairs = drawn(kind(sizes, batch_size, drop_last=drop_last, **options), range(60))
    for task, size in enumerate(sizes.values()):
        rows = [row for t, row in pairs if t == task]
        for start in range(0, len(rows), size):
            one_pass = rows[start : start + size]
            assert len(set(one_pass) & set(range(size))) == len(one_pass)


@given(SIZES, st.integers(1, 9), st.booleans(), st.integers(1, 30))
def test_a_schedule_acts_at_its_step_and_leaves_the_past_alone(sizes, batch_size, drop_last, step):
    sizes["last"] = 9
    plain = BalancedSampler(sizes, batch_size, drop_last=drop_last)
    weights = {"last": {0: 1, step: 0}}
    changed = BalancedSampler(sizes, batch_size, drop_last=drop_last, weights=weights)
    assert drawn(changed, range(step)) == drawn(plain, range(step))
    for later in range(step, step + 15):
        *others, last = counts(changed, later)
        assert last == 0
        assert sum(others) == sum(counts(plain, later))
        assert max(others) - min(others) <= 1


def test_round_robin_takes_turns_across_batches_and_epochs():
    sampler = RoundRobinSampler({"a": 2, "b": 5, "c": 3}, 4, shuffle=False)
    expected = [(turn % 3, turn // 3 % [2, 5, 3][turn % 3]) for turn in range(28)]
    assert drawn(sampler, range(7)) == expected


@given(SIZES, st.integers(1, 9), st.integers(0, 10**9))
def test_a_random_epoch_holds_every_row_once(sizes, batch_size, epoch):
    sampler = RandomSampler(sizes, batch_size, drop_last=False)
    steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
    everything = [(task, row) for task, size in enumerate(sizes.values()) for row in range(size)]
    assert sorted(drawn(sampler, steps)) == everything


@pytest.mark.parametrize("kind", SAMPLERS)
def test_epochs_and_seeds_differ_and_global_generators_are_untouched(kind):
    before = random.getstate(), repr(np.random.get_state())
    orders = {
        tuple(drawn(kind({"a": 24}, 8, seed=seed), range(3 * epoch, 3 * epoch + 3)))
        for seed, epoch in itertools.product([0, 1, -1], range(3))
    }
    assert len(orders) == 9
    assert before == (random.getstate(), repr(np.random.get_state()))


@pytest.mark.parametrize("kind", SAMPLERS)
def test_without_shuffle_rows_come_in_file_order(kind):
    sampler = kind({"a": 10}, 4, shuffle=False, drop_last=False)
    assert [row for _, row in drawn(sampler, range(6))] == 2 * list(range(10))


PINNED = {
    (BalancedSampler, 0): (
        [0, 2, 1, 0, 2, 1, 0, 2],
        [3, 656980486, 84, 4, 704656030, 71, 1, 478552806],
    ),
    (BalancedSampler, 3): (
        [2, 1, 2, 1, 2, 2, 1, 2],
        [366459854, 0, 54889603, 51, 615207279, 960510239, 3, 100953559],
    ),
    (BalancedSampler, 125000013): ([2, 1, 2, 2], [67199715, 34, 304970308, 411550888]),
    (BalancedSampler, 1000000000): (
        [2, 1, 2, 1, 2, 2, 1, 2],
        [760845880, 25, 697746947, 44, 783385553, 536343088, 62, 125643818],
    ),
    (RoundRobinSampler, 0): ([0, 1, 2, 0, 1, 2, 0, 1], [3, 84, 656980486, 4, 71, 704656030, 1, 9]),
    (RoundRobinSampler, 1000000000): (
        [1, 2, 0, 1, 2, 0, 1, 2],
        [65, 859441669, 3, 22, 832232455, 1, 86, 236810486],
    ),
    (RandomSampler, 0): (
        [2, 2, 2, 2, 2, 2, 2, 2],
        [500319701, 684120156, 318340287, 447766641, 590598630, 976560522, 548552203, 203742215],
    ),
    (RandomSampler, 1000000000): (
        [2, 2, 2, 2, 2, 2, 2, 2],
        [225898041, 395505907, 179108250, 186449413, 365246252, 665640095, 9311971, 809450458],
    ),
}


@pytest.mark.parametrize(("kind", "step"), PINNED)
def test_released_orders_never_change(kind, step):
    """Stored runs resume into these orders. If this fails, change the code and not the table."""
    mixing = {"weights": {"a": {0: 300, 2: 0.5}, "b": 70}, "temperature": 0.3}
    options = mixing if kind is BalancedSampler else {}
    sampler = kind({"a": 5, "b": 103, "红": 10**9}, 8, seed=7, drop_last=False, **options)
    assert tuple(part.tolist() for part in sampler.draw(step)) == PINNED[kind, step]


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("drop_last", [True, False])
def test_grains_own_loader_gives_the_same_rows(kind, drop_last):
    tasks = {"a": [{"x": i} for i in range(9)], "b": [{"x": 100 + i} for i in range(6)]}
    options = {"drop_last": drop_last, "seed": 3, "process_index": 1, "process_count": 2}
    ours = TaskLoader(tasks, 4, strategy=kind.strategy, **options)
    batches = [ours.batch(step) for step in range(2 * len(ours))]
    expected = [
        (t, x) for b in batches for t, x in zip(b["task_id"], b["x"], strict=True) if t >= 0
    ]
    source = ConcatSource(tasks)
    sampler = kind(source.sizes, 4, num_epochs=2, **options)
    theirs = grain.DataLoader(
        data_source=source, sampler=sampler, operations=[grain.transforms.Batch(2)]
    )
    assert [p for b in theirs for p in zip(b["task_id"], b["x"], strict=True)] == expected


def test_grain_can_restore_its_place_in_an_endless_sampler():
    def rows():
        source = ConcatSource({"a": [{"x": i} for i in range(9)]})
        return iter(grain.DataLoader(data_source=source, sampler=BalancedSampler(source.sizes, 3)))

    first, second = rows(), rows()
    assert len(list(itertools.islice(first, 20))) == 20
    second.set_state(first.get_state())
    assert list(itertools.islice(second, 9)) == list(itertools.islice(first, 9))
