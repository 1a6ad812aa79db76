import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain import (
    ConfigError,
    cosine_noise_schedule,
    diffusion_loss,
    flow_noise_schedule,
    guided_sample,
    linear_noise_schedule,
    scaled_linear_noise_schedule,
)

STD, ROWS = 0.5, 4000
CURVED = [cosine_noise_schedule, linear_noise_schedule, scaled_linear_noise_schedule]
OBJECTIVES = [(kind, schedule) for kind in ("noise", "v") for schedule in CURVED]
OBJECTIVES += [
    ("flow", flow_noise_schedule),
    ("v", flow_noise_schedule),
    ("flow", cosine_noise_schedule),
]
NOISE = np.random.default_rng(0).normal(size=ROWS).astype(np.float32)
NOISE = (NOISE - NOISE.mean()) / NOISE.std()


def exact(prediction, schedule, std=STD):
    """The best denoiser of a Gaussian whose mean is the context, by Bayes' rule."""

    def denoiser(x, t, mean):
        alpha, sigma = schedule(t)
        surprise = (x - alpha * mean) / (alpha**2 * std**2 + sigma**2)
        clean, noise = mean + alpha * std**2 * surprise, sigma * surprise
        return {"noise": noise, "v": alpha * noise - sigma * clean, "flow": noise - clean}[
            prediction
        ]

    return denoiser


@pytest.mark.parametrize(("prediction", "schedule"), OBJECTIVES)
def test_the_exact_denoiser_of_a_gaussian_gives_that_gaussian(prediction, schedule):
    options = {"prediction": prediction, "schedule": schedule}
    found = guided_sample(exact(**options), NOISE, np.full(ROWS, 0.8), steps=400, **options)
    # Pure noise lacks the mean's last trace, which is largest in the scaled linear schedule.
    trace = 0.8 * STD * float(schedule(jnp.ones(()))[0])
    np.testing.assert_allclose(found, 0.8 - trace + STD * NOISE, atol=0.02)


@pytest.mark.parametrize(("prediction", "schedule"), [OBJECTIVES[0], *OBJECTIVES[5:7]])
def test_the_loss_is_zero_for_the_exact_denoiser_of_one_point_alone(prediction, schedule):
    x, options = jnp.full(64, 0.8), {"prediction": prediction, "schedule": schedule}
    denoiser, key = exact(std=0, **options), jax.random.key(0)
    assert diffusion_loss(denoiser, x, x, key, **options).max() < 1e-6
    assert diffusion_loss(denoiser, x, -x, key, **options).mean() > 0.1


def test_flow_sampling_is_eulers_method():
    def velocity(x, t, context):
        return jnp.sin(x) * t + 1

    expected = NOISE
    for t in (1, 0.75, 0.5, 0.25):
        expected = expected - 0.25 * (np.sin(expected) * t + 1)
    np.testing.assert_allclose(guided_sample(velocity, NOISE, None, steps=4), expected, atol=1e-5)


def test_guidance_one_is_conditional_sampling_and_other_scales_extrapolate():
    denoiser, means = exact("flow", flow_noise_schedule), np.full(ROWS, 0.8, np.float32)
    conditional = guided_sample(denoiser, NOISE, means)

    @jax.jit  # A traced scale takes both passes.
    def guided(scale):
        return guided_sample(denoiser, NOISE, means, unconditional=0.3, guidance_scale=scale)

    np.testing.assert_allclose(guided(1.0), conditional, atol=1e-6)
    # This denoiser is linear in the mean, so guidance moves the mean and nothing else.
    np.testing.assert_allclose(guided(0.0), conditional - 0.5, atol=1e-4)
    np.testing.assert_allclose(guided(3.0), conditional + 1.0, atol=1e-4)


def test_clipping_bounds_the_samples():
    found = guided_sample(exact("flow", flow_noise_schedule), NOISE, np.full(ROWS, 0.8), clip=1.0)
    assert found.max() == 1 and found.min() < 0


def test_dropout_replaces_the_whole_context_of_that_share_of_rows():
    seen = {}

    def spy(x, t, context):
        seen.update(context)
        return x

    context = {"ids": np.ones((ROWS, 3), np.int32), "mask": np.ones(ROWS, bool)}
    empty = {"ids": np.array([7, 8, 9]), "mask": False}
    diffusion_loss(spy, NOISE, context, jax.random.key(0), unconditional=empty, context_dropout=0.2)
    kept = np.asarray(seen["mask"])
    assert kept.mean() == pytest.approx(0.8, abs=0.02)
    np.testing.assert_array_equal(seen["ids"], np.where(kept[:, None], 1, [7, 8, 9]))


@pytest.mark.parametrize(
    ("schedule", "betas"),
    [
        (linear_noise_schedule, np.linspace(1e-4, 0.02, 1000)),
        (scaled_linear_noise_schedule, np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2),
    ],
)
def test_the_linear_schedules_follow_their_discrete_originals(schedule, betas):
    alpha, _ = schedule(jnp.arange(1, 1001) / 1000)
    np.testing.assert_allclose(alpha, np.cumprod(1 - betas) ** 0.5, atol=2e-3)


@given(st.sampled_from(CURVED), st.floats(0, 0.99))
def test_curved_schedules_keep_the_variance_and_lose_signal(schedule, t):
    (alpha, later), (sigma, _) = map(np.asarray, schedule(jnp.array([t, t + 0.01])))
    assert alpha**2 + sigma**2 == pytest.approx(1, abs=1e-5)
    assert 0 < later < alpha


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction": "epsilon"}, "noise, v, flow"),
        ({"prediction": "noise", "schedule": flow_noise_schedule}, "no signal"),
        ({"guidance_scale": 2}, "needs `unconditional`"),
        ({"steps": 0}, "at least 1"),
        ({}, r"gave shape \(4000, 1\)"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        guided_sample(lambda x, t, context: x[:, None], NOISE, NOISE, **options)
