import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.lm import cached
from jaxtrain.models.lm import generate as generation
from jaxtrain.models.lm.generate import generate

PROMPTS = [[5], [1, 2, 3, 4, 5, 6, 7], list(range(20))]


def run(model, prompts=PROMPTS, max_new_tokens=20, seed=0, **options):
    key = jax.random.key(seed)
    steps = list(generate(model, prompts, max_new_tokens=max_new_tokens, key=key, **options))
    assert all(step.dtype == np.int32 for step in steps)
    return np.array(steps).T.tolist()


def uncached(forward, model, prompt, count):
    """Greedy tokens from a full pass each, with the documented window."""
    limit = model.config.max_len
    context, out = prompt[-limit:], []
    for _ in range(count):
        logits = forward(model, np.array([context + [0] * (limit - len(context))] * 2))
        out.append(int(np.asarray(logits)[0, len(context) - 1].argmax()))
        context = [*context, out[-1]]
        if len(context) > limit:
            context = context[-(limit * 3 // 4) :]
    return out


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_cached_equals_uncached_for_ragged_prompts_and_past_max_len(tiny, forward, family):
    expected = [uncached(forward, tiny(family), prompt, 20) for prompt in PROMPTS]
    assert run(tiny(family, dropout=0.5), temperature=0) == expected


def test_a_cache_that_grows_loses_nothing(tiny, forward, monkeypatch):
    monkeypatch.setattr(cached, "_MIN_BUCKET", 4)
    monkeypatch.setattr(generation, "FIRST_ROOM", 2)
    assert run(tiny(), [[5]], 14, temperature=0) == [uncached(forward, tiny(), [5], 14)]


def test_a_row_ends_before_its_stop_token_and_the_stream_with_the_last_row(tiny):
    free = run(tiny())
    stops = [free[0][3], free[1][6], free[2][9]]
    ends = [min(row.index(stop) for stop in stops if stop in row) for row in free]
    assert len(set(ends)) > 1
    expected = [row[:end] + [-1] * (max(ends) - end) for row, end in zip(free, ends, strict=True)]
    assert run(tiny(), stop_ids=stops) == expected


@pytest.mark.parametrize(
    "options",
    [{"temperature": 2.0}, {"top_k": 3}, {"top_p": 0.6}, {"vocab_limit": 5, "top_k": 99}],
)
def test_tokens_are_drawn_with_the_models_probabilities(tiny, forward, options):
    logits = np.asarray(forward(tiny(), np.full((2, 16), 5)))[0, 0]
    expected = np.exp(logits / options.get("temperature", 1))
    expected[options.get("vocab_limit", 37) :] = 0
    order = np.argsort(-expected)
    reach = np.searchsorted(np.cumsum(expected[order]) / expected.sum(), options.get("top_p", 2))
    expected[order[min(options.get("top_k", 37), reach + 1) :]] = 0

    drawn = np.ravel(run(tiny(), [[5]] * 4000, 1, **options))
    shares = np.bincount(drawn, minlength=37) / len(drawn)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.025)
    assert not shares[expected == 0].any()


def test_the_key_decides_the_sample_and_a_tiny_temperature_is_greedy(tiny):
    assert run(tiny(), seed=1) == run(tiny(), seed=1) != run(tiny(), seed=2)
    assert run(tiny(), temperature=1e-45) == run(tiny(), temperature=0)


def test_other_prompts_lengths_and_weights_do_not_recompile(tiny, caplog):
    run(tiny())
    other = jax.tree.map(lambda x: jax.device_put(np.asarray(x) * 2), tiny())
    with jax.log_compiles():
        run(other, [[1, 2], [3], [4, 5, 6]], 7, temperature=0.7)
    assert "Compiling" not in caplog.text


def test_sharded_parameters_give_the_same_tokens(tiny):
    mesh = Mesh(np.array(jax.devices()), ("fsdp",))

    def shard(x):
        spec = (
            PartitionSpec(None, "fsdp") if x.ndim == 2 and x.shape[1] % 4 == 0 else PartitionSpec()
        )
        return jax.device_put(x, NamedSharding(mesh, spec))

    assert run(jax.tree.map(shard, tiny())) == run(tiny())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ConfigError, "temperature is -1"),
        ({"temperature": float("nan")}, ConfigError, "temperature is nan"),
        ({"top_k": 0}, ConfigError, "top_k is 0"),
        ({"top_p": 1.5}, ConfigError, "top_p is 1.5"),
        ({"prompts": [[1], []]}, DataError, "Prompt 2 has no tokens"),
        ({"prompts": [[37]]}, DataError, "Prompt 1 has token id 37"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(tiny, options, error, message):
    with pytest.raises(error, match=message):
        generate(tiny(), **{"prompts": [[1]]} | options, max_new_tokens=1, key=jax.random.key(0))


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_log_probabilities_and_stop_tokens_are_those_of_a_plain_pass(tiny, forward, temperature):
    prompts, stops = [[1, 2, 3], [1, 2, 4, 5], [1, 2, 3], [7]], list(range(0, 37, 5))
    options = {"max_new_tokens": 11, "key": jax.random.key(3), "temperature": temperature}
    written = generate(
        tiny(), prompts, stop_ids=stops, top_k=9, logprobs=True, **options
    ).completions()
    assert any(one.stop_id is not None for one in written) or not temperature
    for prompt, (ids, stop_id, logprobs) in zip(prompts, written, strict=True):
        assert stop_id in stops or (stop_id is None and len(ids) == 11)
        row = prompt + ids + [stop_id] * (stop_id is not None)
        logits = np.asarray(forward(tiny(), np.array([row + [0] * (16 - len(row))] * 2)))[0]
        table = jax.nn.log_softmax(logits / (temperature or 1))
        expected = [table[n - 1, row[n]] for n in range(len(prompt), len(row))]
        np.testing.assert_allclose(logprobs, expected, atol=1e-4)


def test_a_tree_holds_every_prompt_and_each_shared_opening_once():
    rng = np.random.default_rng(0)
    for _ in range(50):
        prompts = [rng.integers(1, 3, rng.integers(1, 8)).tolist() for _ in range(9)]
        tree = cached.PromptTree.of(prompts, 8)
        for prompt, nodes in zip(prompts, tree.nodes, strict=True):
            assert tree.tokens[nodes[: len(prompt)]].tolist() == prompt
            assert tree.positions[nodes[: len(prompt)]].tolist() == list(range(len(prompt)))
        count = len({tuple(prompt[: n + 1]) for prompt in prompts for n in range(len(prompt))})
        assert np.count_nonzero(tree.tokens) == count
        assert tree.nodes.ravel()[tree.origins[:count]].tolist() == list(range(count))


def test_greedy_rows_that_move_up_as_others_end_write_the_same(tiny, monkeypatch):
    monkeypatch.setattr(generation, "_FEWEST_ROWS", 2)
    options = {"max_new_tokens": 14, "key": jax.random.key(0), "temperature": 0}
    prompts = [[token] for token in range(24)]
    free = [one.ids for one in generate(tiny(), prompts, **options).completions()]
    stops = sorted({ids[2] for ids in free[4:]} - {free[0][2]} - set(free[0]))
    expected = [list(itertools.takewhile(lambda token: token not in stops, ids)) for ids in free]
    assert 0 < sum(len(ids) > 5 for ids in expected) <= 16
    found = generate(tiny(), prompts, stop_ids=stops, **options).completions()
    assert [one.ids for one in found] == expected


def test_an_accelerators_loop_goes_on_rightly_after_the_longest_row_has_filled_the_cache(
    tiny, forward, monkeypatch
):
    prompts = [[3, 1, 4, 1, 5, 9], [5]]
    long, short = (uncached(forward, tiny(), prompt, 9) for prompt in prompts)
    stop = next(token for token in range(37) if token not in short + long)
    monkeypatch.setattr(cached, "_MIN_BUCKET", 4)
    monkeypatch.setattr(generation, "FIRST_ROOM", 2)
    monkeypatch.setattr(
        generation, "tuning", SimpleNamespace(on_cpu=lambda: False, stored=lambda x: x)
    )
    sample = generation._Rule.sample

    def stopping(rule, logits, step):
        tokens, logprobs = sample(rule, logits, step)
        return tokens.at[0].set(jax.numpy.where(step == 2, stop, tokens[0])), logprobs

    monkeypatch.setattr(generation._Rule, "sample", stopping)
    options = {"max_new_tokens": 9, "temperature": 0, "stop_ids": [stop], "vocab_limit": 99}
    found = generate(tiny(), prompts, key=jax.random.key(0), **options).completions()
    assert [one.ids for one in found] == [long[:2], short]

    static, arrays = cached.StaticModel.split(tiny())
    cache = cached.prefill(static, 8, arrays, cached.PromptTree.of(prompts, 8), {})[1]
    rule, rows = (
        generation._Rule(jax.random.key(0), 1.0, None, np.array([0]), 1, 98, False),
        np.ones(2, int),
    )
    program = str(generation._write.trace(static, arrays, cache, rows, rows, rule, 0, 4).jaxpr)
    assert "scan[" in program and "while[" not in program  # That would wait for the host.
