"""`minimize` finds the minimum, and says so only when it has."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

import gradtx as gx

METHODS = {
    "default": None,
    "lbfgs": gx.lbfgs(),
    "backtracking": gx.lbfgs(search=gx.backtracking_search()),
    "newton": gx.newton(),
    "newton_cg": gx.newton_cg(),
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def rosenbrock(p, scale=1.0, offset=0.0):
    return scale * ((1 - p[:-1]) ** 2 + 100 * (p[1:] - p[:-1] ** 2) ** 2).sum() + offset


def planar(p, which, c):
    """Many hard cases in one function, so that they share a compilation."""
    cases = [
        lambda x, y: rosenbrock(p, c),
        lambda x, y: rosenbrock(p, 1, c),
        lambda x, y: (rosenbrock(p) + c) - c,
        lambda x, y: c * x - jnp.log(x) + y**2,
        lambda x, y: x**2 - y**2 + y**4 / 4,
        lambda x, y: (x - c) ** 4 + (y - c) ** 4,
        lambda x, y: (x**2 - 1) ** 2 + y**2,
        lambda x, y: (x + y - 1) ** 2 + c,
        lambda x, y: x + c * y**2,
        lambda x, y: x + y + (x - y) ** 2,
        lambda x, y: x**3 + y**2,
        lambda x, y: -jnp.exp(x) + y**2,
        lambda x, y: -(x**2) - y**2,
    ]
    return jax.lax.switch(which, cases, *p)


SCALED, OFFSET, CANCELLED, BARRIER, SADDLE, QUARTIC, WELL, VALLEY, *UNBOUNDED = range(13)


@each_method
@pytest.mark.slow
def test_hard_cases(method, dtype):
    def solve(which, c, start):
        return gx.minimize(planar, start, args=(which, c), method=method, history=True)

    def check(which, c, start, expected, rtol=0.0, atol=0.0):
        result = solve(which, c, start)
        assert result.success, (which, c, result)
        assert_allclose(abs(result.params), expected, rtol, atol, err_msg=f"{which} {c}")
        assert (np.diff(result.history.value) <= 0).all()

    for scale in 1e-12, 1.0, 1e12, 1e20:
        check(SCALED, scale, [-1.2, 1], [1, 1], 1e-4)
    for which, offset in (OFFSET, 1e6), (CANCELLED, 1e3):
        result = solve(which, offset, [-1.2, 1])
        assert result.success and rosenbrock(result.params) <= np.spacing(dtype.type(offset))
    for c in 10.0, 1e3, 1e8:
        check(BARRIER, c, [1, 0], [1 / c, 0], 1e-3, 1e-20)
    for start in [1, 0], [0, 0]:
        check(SADDLE, 0.0, start, [0, 2**0.5], atol=1e-3)
    for c in 0.0, 2.0:
        check(QUARTIC, c, [1, 3], [c, c], atol=1e-3)
    for start in [0.1, 0], [1e8, 1]:
        check(WELL, 0.0, start, [1, 0], atol=1e-4)
    for c in 0.0, 1.0:
        result = solve(VALLEY, c, [3, 1])
        assert result.success and abs(result.params.sum() - 1) < 1e-3

    for which in UNBOUNDED:
        result = solve(which, 1.0, [1, 0.5])
        # Backtracking never lengthens a step, so it can run out of steps on a straight slope.
        slow = method == METHODS["backtracking"] and result.status == "out of steps"
        assert result.status == "unbounded" or slow, (which, result)
        assert not result.success and np.isfinite([*result.params, result.value]).all()
    result = solve(BARRIER, 1.0, [-1, 0])
    assert result.status == "not finite" and list(result.params) == [-1, 0]


@functools.cache
def cancer():
    x, y = load_breast_cancer(return_X_y=True)
    return x, 2.0 * y - 1


def logistic(p, x, y):
    return jax.nn.softplus(-y * (x @ p["w"] + p["b"])).mean() + (p["w"] ** 2).sum() / (2 * len(y))


@pytest.mark.parametrize("name", ["default", "lbfgs", "newton"])
@pytest.mark.slow
def test_unscaled_logistic_regression(name, dtype):
    start, data = {"w": jnp.zeros(30), "b": 0}, tuple(map(jnp.asarray, cancer()))
    result = gx.minimize(logistic, start, args=data, method=METHODS[name])
    assert result.success or name == "lbfgs"
    assert not result.success or abs(result.value - 0.094542) < 1e-6


@pytest.mark.slow
def test_gaussian_process_likelihood_with_an_indefinite_start(x64):
    t = np.linspace(0, 5, 25)
    y = np.sin(2 * t) + np.random.default_rng(0).normal(0, 0.1, 25)

    def loss(p):
        size, length, noise = jnp.exp(p)
        k = size * jnp.exp(-((t - t[:, None]) ** 2) / (2 * length**2)) + noise * jnp.eye(25)
        root = jnp.linalg.cholesky(k)
        return y @ jax.scipy.linalg.cho_solve((root, True), y) / 2 + jnp.log(jnp.diag(root)).sum()

    start = jnp.array([0.0, 0.3, 0.0])
    assert np.linalg.eigvalsh(jax.hessian(loss)(start))[0] < 0
    result = gx.minimize(loss, start, method=gx.newton())
    assert result.success and result.value < -10
    assert_allclose(jax.grad(loss)(result.params), 0, atol=1e-8)


@pytest.mark.slow
def test_large_badly_scaled_problem_and_large_saddle(dtype):
    units = jnp.logspace(-3, 3, 2000)

    def loss(p, depth):
        z = units * p[1:]
        chain = ((z - 1) ** 2).sum() + (jnp.diff(z) ** 2).sum()
        return chain + depth * (p[0] ** 2 - 1) ** 2 + 1

    for depth in 0.0, 1.0:
        result = gx.minimize(loss, jnp.zeros(2001), args=(depth,))
        assert result.success
        assert_allclose(result.value, 1, atol=1e-5)


@pytest.mark.slow
def test_other_endings_are_named():
    assert gx.minimize(rosenbrock, [-1.2, 1], max_steps=5).status == "out of steps"
    diverged = gx.minimize(rosenbrock, [-1.2, 1], method=gx.sgd(1.0))
    assert diverged.status == "not finite" and diverged.value == pytest.approx(24.2)
    wrong_gradient = lambda x: jax.lax.stop_gradient(2 * x**2) - x**2
    assert gx.minimize(wrong_gradient, 1.0).status == "search failed"


@pytest.mark.parametrize("method", [optax.lbfgs(), gx.adam(optax.exponential_decay(0.3, 30, 0.5))])
@pytest.mark.slow
def test_any_transformation_is_a_method(method):
    result = gx.minimize(lambda p: ((p - 2) ** 2).sum() + 1, [0, 1], method=method)
    assert result.success
    assert_allclose(result.params, 2, rtol=1e-5)


def distance(p, target=2.0):
    return sum((abs(x - target) ** 2).sum() for x in jax.tree.leaves(p) if x.dtype != jnp.int32)


@pytest.mark.slow
def test_starts_as_people_type_them():
    for start in [0, 1], (0, 1.0), np.array([0, 1]), np.float32([0, 1]):
        assert_allclose(gx.minimize(distance, start).params, jnp.full(2, 2.0), 1e-6, strict=True)
    start = {"a": 1, "b": [[0, 1]], "n": jnp.int32(7), "h": jnp.bfloat16(1), "z": 1j, "no": None}
    result = gx.minimize(distance, start, args=2.0)
    assert result.success and result.params["n"] == 7 and result.params["h"].dtype == jnp.bfloat16
    assert_allclose([complex(result.params[k].sum()) for k in "abhz"], [2, 4, 2, 2], atol=1e-5)
    assert "status: converged" in repr(result)


def test_new_args_compile_nothing_and_new_closed_over_values_count(compilations):
    centre = np.array([1.0])

    def loss(x, shift, name):
        return ((x - centre - shift) ** 2).sum()

    assert gx.minimize(loss, 0, args=(1.0, "a")).params == pytest.approx(2)
    compilations.clear()
    assert gx.minimize(loss, 3, args=(2.0, "a")).params == pytest.approx(3)
    centre = np.array([5.0])
    assert gx.minimize(loss, 3, args=(2.0, "a")).params == pytest.approx(7)
    centre[0] = 6
    assert gx.minimize(loss, 3, args=(2.0, "a")).params == pytest.approx(8)
    assert not compilations


def test_an_edited_loss_does_not_compile_the_test_of_convergence_again(compilations):
    solve = lambda f: gx.minimize(lambda p: f(p - 1).sum(), [0, 3], method=gx.lbfgs())
    solve(jnp.square)
    compilations.clear()
    assert_allclose(solve(jnp.cosh).params, 1, atol=1e-3)
    assert len(compilations) == 2  # The method's steps, and the loss with its Hessian.


def test_objects_that_change_in_place_count():
    frame = pd.DataFrame({"y": [1.0, 3.0], "name": ["a", "b"]})
    box, weights = types.SimpleNamespace(shift=0.0), [1.0, 1.0]

    def loss(x, frame, box):
        return jnp.array(weights) @ (x - frame.y.to_numpy() - box.shift) ** 2

    solve = lambda: gx.minimize(loss, 0, args=(frame, box)).params
    assert solve() == pytest.approx(2)
    frame["y"] += 10
    assert solve() == pytest.approx(12)
    box.shift = 1.0
    assert solve() == pytest.approx(13)
    weights[1] = 0.0
    assert solve() == pytest.approx(12)


@pytest.mark.parametrize("times", [[10**10, 3 * 10**10], np.array([10**10, 3 * 10**10])])
def test_large_integers_do_not_wrap(times):
    result = gx.minimize(lambda x, t, unit: ((x - t / unit) ** 2).sum(), 0, args=(times, 10**10))
    assert result.params == pytest.approx(2)


@pytest.mark.slow
def test_under_jit_and_vmap():
    solve = lambda scale: gx.minimize(rosenbrock, [-1.2, 1], args=(scale,))
    result = jax.jit(jax.vmap(solve))(jnp.array([1.0, 1e6, jnp.nan]))
    assert list(result.status == "converged") == [True, True, False]
    assert result.status[2] == "not finite"
    assert_allclose(result.params[:2], 1, rtol=1e-4)


@pytest.mark.slow
def test_aux_history_progress_and_evaluation_count(capsys):
    calls = []

    def loss(p):
        jax.debug.callback(calls.append, p)
        return rosenbrock(p), {"sum": p.sum()}

    result = gx.minimize(loss, [-1.2, 1], has_aux=True, history="params", progress=True)
    jax.effects_barrier()
    assert result.aux["sum"] == pytest.approx(2)
    assert result.history.params.shape == (result.steps + 1, 2)
    assert_allclose(jax.vmap(rosenbrock)(result.history.params), result.history.value, 1e-4, 1e-9)
    assert "loss=" in capsys.readouterr().err
    assert len(calls) == result.evaluations + 1  # The other call is for `aux`.


@pytest.mark.parametrize("name", ["default", "newton_cg"])
@pytest.mark.slow
def test_losses_that_forward_mode_cannot_differentiate(name):
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (exp(x), exp(x)), lambda y, g: (g * y,))

    @jax.custom_vjp
    def host_exp(x):
        return jax.pure_callback(np.exp, x, x, vmap_method="sequential")

    slope = lambda x: jax.pure_callback(np.exp, x, x, vmap_method="sequential")
    host_exp.defvjp(lambda x: (host_exp(x), x), lambda x, g: (g * slope(x),))
    for fn in exp, host_exp:
        result = gx.minimize(lambda x, fn=fn: (fn(x) - 2 * x).sum(), [0, 3], method=METHODS[name])
        assert result.success
        assert_allclose(result.params, np.log(2), rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.minimize(lambda p: p, [0, 1]), r"real scalar, not float32\[2\]"),
        (lambda: gx.minimize(lambda p: (p, p), 0), "real scalar, not a tuple"),
        (lambda: gx.minimize(distance, 0, has_aux=True), "pair"),
        (lambda: gx.minimize(distance, 0, method="BFGS"), r"gradtx.lbfgs\(\)"),
        (lambda: gx.minimize(distance, 0, method=gx.bfgs), r"bfgs\(...\)"),
        (lambda: gx.minimize(distance, 0, max_steps=-1), "max_steps"),
        (lambda: gx.minimize(distance, []), "no numbers"),
        (lambda: gx.minimize(distance, np.zeros(10**6), method=gx.bfgs()), r"lbfgs\(\)"),
        (lambda: gx.minimize(distance, np.zeros(10**6), method=gx.newton()), r"newton_cg\(\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("second", [np.float64(0), np.float32(0), np.complex128(0)])
@pytest.mark.slow
def test_a_tree_keeps_its_shapes_and_dtypes_along_the_path(second, x64):
    start = {"a": np.zeros((2, 3)), "b": second, "frozen": np.int32(4)}
    target = np.arange(6).reshape(2, 3)
    loss = lambda p: ((p["a"] - target) ** 2).sum() + ((d := p["b"] - 2) * d.conj()).real
    result = gx.minimize(loss, start, history="params")
    assert result.success and result.params["frozen"] == 4
    assert result.params["b"].dtype == second.dtype
    for key, value in ("a", target), ("b", 2):
        assert_allclose(result.params[key], value, atol=1e-6)
        assert_allclose(result.history.params[key][0], start[key])
        assert_allclose(result.history.params[key][-1], value, atol=1e-5)
