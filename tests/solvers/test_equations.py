"""`root`, `fixed_point` and Anderson acceleration."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import gradtx


@pytest.mark.parametrize(
    ("fun", "start", "answer"),
    [
        (jnp.arctan, 30, 0),
        (lambda x: jnp.exp(x) - 1.001, 5, np.log(1.001)),
        (lambda x: (x - 1) ** 2, 3, 1),
        (lambda x: x**3 - 8, 0, 2),
        (lambda x: x**2 - 1e20, 1, 1e10),
        (lambda p: [1e15 * (p @ p - 25), 1e-15 * (p[0] - 3)], [1, 1], [3, 4]),
        (lambda p: [p[0] - 1, p[1] - 2, p.prod() - 2], [5, 5], [1, 2]),
    ],
)
@pytest.mark.slow
def test_roots_are_found(fun, start, answer):
    result = gradtx.root(fun, jnp.float32(start))
    assert result.success
    assert_allclose(result.params, answer, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: (x - 3) ** 2 + 1e-4,
        lambda x: abs(x - 3) + 1e-3,
        lambda x: jnp.sign(x - 3.1) + 0.5,
        lambda x: (x - 1e4) ** 2 + 0.1,
        jnp.exp,
        lambda x: 1 / x,
        lambda x: [1e9 * (x - 1), 1e-9 * (x - 2)],
    ],
)
@pytest.mark.slow
def test_a_small_residual_is_no_root(fun):
    assert gradtx.root(fun, jnp.float32(2)).status in ("no root", "plateau", "out of steps")


@pytest.mark.slow
def test_a_minimum_far_from_the_origin_is_no_root():
    assert gradtx.root(lambda x: jnp.sin(x) + 1.001, 1e4).status == "no root"


@pytest.mark.slow
def test_bounds_choose_the_root():
    assert gradtx.root(lambda x: x**2 - 4, 0.1, bounds=(None, -1)).params == pytest.approx(-2)
    assert gradtx.root(lambda x: x**2 - 4, 0.1, bounds=(-1, 1)).status == "no root"
    assert gradtx.root(lambda x: x * (1 + x), 1, bounds=(0, None)).success


@pytest.mark.slow
def test_a_batch_of_roots_has_derivatives():
    cube_root = lambda a: gradtx.root(lambda x: x**3 - a, 1).params
    a = jnp.array([8.0, 27.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(cube_root)))(a)
    assert_allclose([values, slopes], [[2, 3], [1 / 12, 1 / 27]], rtol=1e-5)


@pytest.mark.slow
def test_a_large_system_is_solved_and_differentiated_without_a_matrix(x64):
    n = 1500
    drift = lambda u: 3 * u - jnp.pad(u, (1, 0))[:-1] - jnp.pad(u, (0, 1))[1:] / 2
    solution = lambda b: gradtx.root(lambda u: drift(u) + u**3 - b, jnp.zeros(n)).params
    b = np.sin(np.arange(n))
    u, pull = jax.vjp(solution, b)
    assert abs(drift(u) + u**3 - b).max() < 1e-13
    transposed = np.array([-np.ones(n), 3 + 3 * u**2, -np.ones(n) / 2])
    assert_allclose(pull(b)[0], scipy.linalg.solve_banded((1, 1), transposed, b), atol=1e-9)


@pytest.mark.parametrize("method", [None, gradtx.identity()], ids=repr)
@pytest.mark.slow
def test_fixed_points_of_a_tree_even_where_the_iteration_diverges(method):
    swap = lambda p: {"a": 3 * p["b"] - 1, "b": jnp.tanh(p["a"]) + 2 * p["a"] + 1}
    result = gradtx.fixed_point(swap, {"a": 0.0, "b": 0.0}, method=method)
    assert result.success
    chex.assert_trees_all_close(result.params, swap(result.params), atol=1e-5)


@pytest.mark.slow
def test_a_map_that_only_fades_has_no_fixed_point():
    assert not gradtx.fixed_point(lambda x: x + jnp.exp(-x), 0.0).success
    with pytest.raises(ValueError, match=r"shape \(2,\), but \(\)"):
        gradtx.fixed_point(jnp.sum, [1, 1])


@pytest.mark.slow
def test_a_fixed_points_derivative_equals_finite_differences(x64):
    settled = lambda a: gradtx.fixed_point(lambda x: a * jnp.cos(x), 0.0).params
    expected = (settled(0.9 + 1e-6) - settled(0.9 - 1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.grad(settled))(0.9), expected, rtol=1e-7)


def test_anderson_solves_a_linear_map_in_as_many_steps_as_gmres(x64):
    rng = np.random.default_rng(0)
    matrix, b, x = rng.normal(size=(4, 4)), rng.normal(size=4), jnp.zeros(4)
    tx = gradtx.anderson_acceleration(4)
    state = tx.init(x)
    for _ in range(5):
        step, state = tx.update(matrix @ x + b - x, state, x)
        x += step
    assert_allclose(x, np.linalg.solve(np.eye(4) - matrix, b), rtol=1e-7)


def test_a_root_far_below_its_start():
    result = gradtx.root(lambda p: [p[0] ** 2 - 2, 1e19 * p[1] * p[0] - 1], [1, 1])
    assert result.success
    assert_allclose(result.params, [2**0.5, 1e-19 / 2**0.5], 1e-6)
