"""The optimizers against Optax, and against their formulas as literal NumPy loops."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.support import OPTIMIZERS, descend, follow, updates_for

pytestmark = pytest.mark.usefixtures("x64")

MASK = {"w": True, "b": False}
DECAY = optax.linear_schedule(0.1, 0.0, 200)
ADAM = {"b1": 0.8, "b2": 0.95, "eps": 1e-3, "eps_root": 1e-4}
CASES = [(name, {}) for name in OPTIMIZERS] + [
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.8, "nesterov": True, "accumulator_dtype": "float64"}),
    ("adagrad", {"initial_accumulator_value": 0, "eps": 1e-3}),
    ("adadelta", {"rho": 0.7, "eps": 1e-3, "weight_decay": 0.1, "weight_decay_mask": MASK}),
    ("rmsprop", {"decay": 0.8, "eps": 1e-3, "initial_scale": 2.0, "eps_in_sqrt": False}),
    ("rmsprop", {"centered": True, "momentum": 0.9, "nesterov": True, "initial_scale": 1.0}),
    ("rmsprop", {"centered": True, "bias_correction": True, "eps": 1e-3}),
    ("rmsprop", {"centered": True, "bias_correction": True, "initial_scale": 0.5}),
    ("rmsprop", {"bias_correction": True, "momentum": 0.5}),
    ("adam", ADAM | {"nesterov": True, "mu_dtype": "float64"}),
    ("adam", {"b1": 0, "b2": 0}),
    ("adamw", ADAM | {"weight_decay": 0.1, "mask": MASK, "nesterov": True}),
    ("adamw", {"weight_decay": DECAY, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}),
    ("nadam", ADAM),
    ("amsgrad", ADAM | {"bias_correction_mu": False}),
    ("amsgrad", {"bias_correction_nu": False}),
    ("adamax", {"b1": 0.7, "b2": 0.9, "eps": 1e-2}),
    ("adabelief", ADAM | {"weight_decay": 0.1, "weight_decay_mask": MASK, "nesterov": True}),
    ("lion", {"b1": 0.95, "b2": 0.8, "weight_decay": 0.1, "mask": MASK}),
    ("lion", {"b2": 0.0}),
    ("lamb", ADAM | {"weight_decay": 0.1, "mask": MASK}),
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_takes_optax_arguments(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (getattr(gradtx, name), getattr(optax, name))
    )
    assert ours == theirs


def schedule(count):
    # Of an int32 it would be float32, which two programs may round differently.
    return optax.warmup_cosine_decay_schedule(0, 0.02, 20, 300)(jnp.float64(count))


@pytest.mark.parametrize("rate", [0.01, schedule])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_agrees_with_optax(name, settings, rate):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(3, 4)), "b": np.zeros(4)}
    gradients = jax.tree.map(lambda p: rng.normal(0.3, size=(300, *p.shape)), params)
    ours, theirs = (
        follow(getattr(lib, name)(rate, **settings), gradients, params) for lib in (gradtx, optax)
    )
    chex.assert_trees_all_close(ours, theirs, rtol=1e-10, atol=1e-10)


def test_three_forms_of_momentum():
    gradients, a = np.random.default_rng(1).normal(size=100), 0.9
    schedule = lambda t: 0.5 ** (t // 20)
    rate, velocity = gradtx.scale_by_learning_rate(schedule), gradtx.scale_by_momentum(a)
    forms = {
        gradtx.chain(velocity, rate): lambda v, g, lr: (a * v + g, -lr * (a * v + g)),
        gradtx.chain(rate, velocity): lambda v, g, lr: (a * v - lr * g,) * 2,
        gradtx.chain(gradtx.scale_by_ema(a), rate): lambda v, g, lr: (
            a * v + (1 - a) * g,
            -lr * (a * v + (1 - a) * g),
        ),
    }
    for tx, formula in forms.items():
        v, expected = 0.0, []
        for t, g in enumerate(gradients):
            v, step = formula(v, g, schedule(t))
            expected.append(step)
        np.testing.assert_allclose(updates_for(tx, gradients, 0.0), expected, atol=1e-12)


def test_nesterov_parameters_are_the_look_ahead_point():
    a, rate, p, v = 0.9, 0.05, np.array([1.0, -2.0]), 0.0
    end = descend(lambda x: (x**4 / 4 + x**2).sum(), gradtx.sgd(rate, a, nesterov=True), p, 30)
    for _ in range(30):
        ahead = p + a * v
        v = a * v - rate * (ahead**3 + 2 * ahead)
        p = p + v
    np.testing.assert_allclose(end, p + a * v, atol=1e-12)


def test_running_statistics():
    x = np.random.default_rng(2).normal(size=50)
    first = [x[0]]
    for value in x[1:]:
        first.append(0.8 * first[-1] + 0.2 * value)
    expected = {
        gradtx.running_sum(): np.cumsum(x),
        gradtx.running_max(): np.maximum.accumulate(abs(x)),
        gradtx.running_norm(): np.sqrt(np.cumsum(x**2)),
        gradtx.scale_by_ema(0.8, start="first"): first,
    }
    for tx, values in expected.items():
        np.testing.assert_allclose(updates_for(tx, x, 0.0), values, atol=1e-12)


@pytest.mark.parametrize("size", [0.0, 1e-3, 1.0, 50.0])
def test_clipping_and_trust_ratio_agree_with_optax(size):
    params = {"w": np.array([[1.0, 2.0]]), "b": np.zeros(2), "c": np.array(3.0)}
    gradients = jax.tree.map(lambda p: size * (p + 1), params)
    for name, args in ("clip_by_global_norm", [2.0]), ("scale_by_trust_ratio", [0.01, 0.5, 1e-3]):
        ours, theirs = (getattr(lib, name)(*args) for lib in (gradtx, optax))
        ours, theirs = (tx.update(gradients, tx.init(params), params)[0] for tx in (ours, theirs))
        chex.assert_trees_all_close(ours, theirs, rtol=1e-12)
