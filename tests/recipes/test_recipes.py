"""Adafactor and Prodigy against Optax, and NorMuon against its paper."""

import ast
import functools
import inspect
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradtx as gx
from tests.support import descend, follow, muon_direction, updates_for

RNG = np.random.default_rng(0)
PARAMS = {
    "w": RNG.normal(size=(5, 7)),
    "stack": RNG.normal(size=(6, 2, 4)),
    "b": np.zeros(7),
    "s": np.array(2.0),
}
GRADIENTS = jax.tree.map(lambda p: RNG.normal(0.3, size=(40, *np.shape(p))), PARAMS)
MASK = {"w": True, "stack": True, "b": False, "s": False}
FADING = lambda t: 1 / (1 + jnp.float64(t) / 20)


@pytest.mark.parametrize(
    "pair", [(gx.adafactor, optax.adafactor), (gx.prodigy, optax.contrib.prodigy)]
)
def test_takes_optaxs_arguments(pair):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in pair
    )
    assert ours == theirs


@pytest.mark.parametrize("file", sorted(Path(gx.recipes.__file__).parent.glob("[a-z]*.py")))
def test_uses_public_names_only(file):
    public = {"gradtx": gx.__all__, "gradtx.extend": gx.extend.__all__, "extend": gx.extend.__all__}
    used = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gradtx"):
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in public:
            used.append((node.value.id, node.attr))
    assert used and all(name in public[module] for module, name in used)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"min_dim_size_to_factor": 4, "learning_rate": FADING, "eps": 1e-2, "decay_rate": 0.5},
        {"min_dim_size_to_factor": 2, "momentum": 0.9, "dtype_momentum": "float64"},
        {"min_dim_size_to_factor": 2, "factored": False, "clipping_threshold": None},
        {
            "multiply_by_parameter_scale": False,
            "weight_decay_rate": 0.01,
            "weight_decay_mask": MASK,
        },
    ],
)
def test_adafactor_agrees_with_optax(settings, x64, monkeypatch):
    # Optax computes its decay in float32, which would hide smaller differences.
    in_float64 = lambda count, power: 1 - (jnp.float64(count) + 1) ** -power
    stage = functools.partial(optax.scale_by_factored_rms, decay_rate_fn=in_float64)
    monkeypatch.setattr("optax._src.factorized.scale_by_factored_rms", stage)
    settings = {"learning_rate": 0.01} | settings
    ours, theirs = (follow(lib.adafactor(**settings), GRADIENTS, PARAMS) for lib in (gx, optax))
    chex.assert_trees_all_close(ours, theirs, rtol=1e-10, atol=1e-10)


def test_adafactor_holds_gradients_whose_squares_are_out_of_range():
    run = jax.jit(lambda g: updates_for(gx.adafactor(1, 2, eps=0), g, PARAMS["w"]))
    for size in 1e-30, 1e30:
        assert_allclose(run(size * GRADIENTS["w"]), run(GRADIENTS["w"]), 1e-4)
    assert not run(0 * GRADIENTS["w"]).any()


def distance_to_three(params):
    return sum((abs(x - 3) ** 2.5).sum() for x in jax.tree.leaves(params))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"learning_rate": FADING, "betas": (0.8, 0.99), "beta3": 0.9, "estim_lr_coef": 0.5},
        {"safeguard_warmup": True, "estim_lr0": 1e-3, "eps": 1e-3},
        {"weight_decay": 0.1, "weight_decay_mask": MASK},
    ],
)
def test_prodigy_agrees_with_optax(settings, x64):
    params = jax.tree.map(jnp.asarray, PARAMS)
    pair = gx.prodigy(**settings), optax.contrib.prodigy(**settings)
    ours, theirs = (descend(distance_to_three, tx, params, 60) for tx in pair)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-8)
    assert distance_to_three(ours) < 0.9 * distance_to_three(params)


def test_prodigy_finds_its_rate_on_bfloat16_parameters():
    end = descend(distance_to_three, gx.prodigy(), jnp.ones(4, jnp.bfloat16), 200)
    assert_allclose(end.astype("f4"), 3, atol=0.1)


def papers_normuon(gradients, b1=0.95, b2=0.95):
    """For a matrix whose rows are neurons. Any orthogonalization will do for the paper."""
    mean, square = 0, 0
    for g in gradients:
        mean = b1 * mean + (1 - b1) * g
        orthogonal = muon_direction(mean, 5)
        square = b2 * square + (1 - b2) * (orthogonal**2).mean(axis=1, keepdims=True)
        normalized = orthogonal / np.sqrt(square)
        yield -0.2 * g.size**0.5 * normalized / np.linalg.norm(normalized)


def test_normuon_is_its_papers_algorithm_in_each_layout(x64):
    g = GRADIENTS["w"]
    gradients = {
        "weight": g,
        "kernel": g.mT,
        "stacked": np.stack([g.mT, 9 * g.mT], 1),
        "scale": g[:, 0],
    }
    zeros = jax.tree.map(lambda g: 0 * g[0], gradients)
    found, expected = updates_for(gx.normuon(1, eps=0), gradients, zeros), [*papers_normuon(g)]
    for layout in found["weight"], found["kernel"].mT, *found["stacked"].mT.swapaxes(0, 1):
        assert_allclose(layout, expected, atol=1e-10)
    assert_allclose(found["scale"], updates_for(optax.adam(1, 0.95, 0.95, 0), g[:, 0], 0 * g[0, 0]))
