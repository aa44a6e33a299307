"""Every decay rate and momentum may be a schedule."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradtx as gx
from tests.support import follow, updates_for

pytestmark = pytest.mark.usefixtures("x64")

GRADIENTS = np.random.default_rng(0).normal(0.5, size=(12, 3, 4))
ZERO = np.zeros((3, 4))
b2 = lambda t: 1 - 0.5 / (jnp.float64(t) + 2)
b1 = lambda t: 0.9 - 0.6 / (jnp.float64(t) + 1)


def weighted_mean(values, decay):
    """At each step, the mean of the values so far, by the weights that the decays leave them."""
    decays = np.array([decay(t) for t in range(len(values))])
    for t in range(len(values)):
        weights = [(1 - decays[i]) * decays[i + 1 : t + 1].prod() for i in range(t + 1)]
        yield np.average(values[: t + 1], axis=0, weights=weights)


def test_adam_divides_weighted_means():
    mean, square = (np.array([*weighted_mean(*x)]) for x in [(GRADIENTS, b1), (GRADIENTS**2, b2)])
    assert_allclose(updates_for(gx.adam(1, b1, b2, 0), GRADIENTS, ZERO), -mean / square**0.5)


def test_centred_rmsprop_divides_by_the_weighted_spread():
    mean, square = (np.array([*weighted_mean(x, b2)]) for x in (GRADIENTS, GRADIENTS**2))
    tx = gx.rmsprop(1, b2, 1e-3, centered=True, bias_correction=True)
    assert_allclose(updates_for(tx, GRADIENTS, ZERO), -GRADIENTS / (square - mean**2 + 1e-3) ** 0.5)


def test_momentum_and_lion_follow_their_formulas():
    velocity, mean, nesterov, lion = 0, 0, [], []
    for t, g in enumerate(GRADIENTS):
        velocity = b1(t) * velocity + g
        nesterov.append(-b1(t) * velocity - g)
        lion.append(-np.sign(b1(t) * mean + (1 - b1(t)) * g))
        mean = b2(t) * mean + (1 - b2(t)) * g
    assert_allclose(updates_for(gx.sgd(1, b1, nesterov=True), GRADIENTS, ZERO), nesterov)
    assert_allclose(updates_for(gx.lion(1, b1, b2), GRADIENTS, ZERO), lion)


def decays_of(name):
    parameters = inspect.signature(getattr(gx, name)).parameters
    return [key for key, x in parameters.items() if "Decay" in str(x.annotation)]


WITH_DECAYS = [
    name for name in gx.__all__ if inspect.isfunction(getattr(gx, name)) and decays_of(name)
]
OTHER_ARGUMENTS = {"learning_rate": 0.1, "inner": gx.scale_by_ema(), "weight": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_DECAYS)
def test_a_constant_schedule_is_that_constant(name):
    def run(decay):
        factory = getattr(gx, name)
        others = {
            k: x for k, x in OTHER_ARGUMENTS.items() if k in inspect.signature(factory).parameters
        }
        decays = {key: (decay, decay) if key == "betas" else decay for key in decays_of(name)}
        return follow(factory(**others, **decays), GRADIENTS[:4], ZERO + 1)

    assert_allclose(run(lambda t: 0.75 + 0 * t), run(0.75), 1e-8)
