"""Constraints in `minimize`, in training and in `classify`, against known solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from flax import nnx
from numpy.testing import assert_allclose

import gradtx
from gradtx import equal_zero, non_negative
from gradtx.curvature import classify


def hs71(x, *_):
    return x[0] * x[3] * x[:3].sum() + x[2]


HS71 = [non_negative(lambda x, a: x.prod() - a), equal_zero(lambda x, a: x @ x - 40)]


def solve_hs71(a, lower=1.0):
    start = jnp.array([1.0, 5, 5, 1])
    return gradtx.minimize(hs71, start, args=(a,), bounds=(lower, 5), constraints=HS71)


@pytest.mark.slow
def test_hock_and_schittkowskis_71st_problem(dtype):
    result, digits = solve_hs71(25.0), 1e-3 if dtype == "float32" else 1e-6
    assert result.success
    assert_allclose(result.params, [1, 4.7429996, 3.8211500, 1.3794083], rtol=digits)
    assert_allclose(result.multipliers, [0.5522937, -0.1614686], rtol=digits)
    assert classify(hs71, result.params, 25.0, bounds=(1, 5), constraints=HS71).kind == "minimum"


@pytest.mark.slow
def test_derivatives_of_a_batch_equal_finite_differences(x64):
    def outputs(settings):
        result = solve_hs71(*settings)
        return jnp.hstack([result.params, result.value, *result.multipliers])

    settings = np.array([[25, 1], [24, 1.1]])
    jacobians = jax.jit(jax.vmap(jax.jacrev(outputs)))(settings)
    for at, jacobian in zip(settings, jacobians, strict=True):
        differences = [(outputs(at + h) - outputs(at - h)) / 2e-4 for h in 1e-4 * np.eye(2)]
        assert_allclose(jacobian.T, differences, atol=1e-5)


@pytest.mark.parametrize(("loss_unit", "unit"), [(1, 1), (1e-9, 1e6), (1e9, 1e-6)])
@pytest.mark.slow
def test_units_do_not_matter_and_a_slack_constraint_has_no_multiplier(loss_unit, unit):
    limits = lambda p, *_: {"disc": unit * (2 - p @ p), "far": [p[0] + 9, p[1] + 9]}
    loss = lambda p, size: size * p.sum()
    result = gradtx.minimize(loss, [0, 0], args=1.0 * loss_unit, constraints=non_negative(limits))
    assert result.success and not result.multipliers[0]["far"].any()
    assert_allclose(
        [*result.params, result.multipliers[0]["disc"] * unit / loss_unit], [-1, -1, 0.5], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("loss", "constraints", "status"),
    [
        (jnp.sum, [non_negative(lambda p: [p[0] - 1, 0.999 - p[0], p[1]])], "infeasible"),
        (jnp.sum, [equal_zero(lambda p: p @ p + 1e-3)], "infeasible"),
        (jnp.sum, [equal_zero(lambda p: p[0] - p[1])], "unbounded"),
        (jnp.sum, [equal_zero(lambda p: jnp.log(-p[0]))], "not finite"),
        (lambda p: p[1] ** 2 - p[0] ** 3, [non_negative(lambda p: 2 - p[0])], "converged"),
        (lambda p: 0.0, [non_negative(lambda p: 0.5 - p @ p)], "converged"),
        (lambda p: p[0] ** 2, [non_negative(lambda p: 0.2 - p[1])], "converged"),
        (lambda p: p[0] ** 2 + jnp.exp(p[1]), [non_negative(lambda p: 0.2 - p[1])], "plateau"),
        (lambda p: p @ p, [equal_zero(lambda p: [p.sum() - 1, 2 * p.sum() - 2])], "converged"),
    ],
)
@pytest.mark.slow
def test_statuses(loss, constraints, status):
    assert gradtx.minimize(loss, [1, 0.5], constraints=constraints).status == status


@pytest.mark.slow
def test_history_and_steps_run_on_through_the_rounds():
    circle = equal_zero(lambda p: p @ p - 2)
    solve = lambda **options: gradtx.minimize(jnp.sum, [1, 0], constraints=circle, **options)
    result = solve(history="params")
    assert len(result.history.value) == result.steps + 1 and np.isfinite(result.history.value).all()
    assert_allclose(result.history.params[np.array([0, -1])], [[1, 0], result.params], atol=1e-7)
    assert (short := solve(max_steps=3)).status == "out of steps" and short.steps == 3


@pytest.mark.slow
def test_a_vertex_of_a_linear_program_is_a_minimum(x64):
    rng = np.random.default_rng(0)
    for cost, matrix in zip(rng.random((5, 9)), rng.random((5, 3, 9)), strict=True):
        b = matrix.mean(axis=1)
        balance = equal_zero(lambda x, cost, matrix, b: matrix @ x - b)
        settings = {"args": (cost, matrix, b), "bounds": (0, None), "constraints": balance}
        result = gradtx.minimize(lambda x, cost, *_: cost @ x, np.ones(9), **settings)
        assert result.success
        assert_allclose(
            result.params, scipy.optimize.linprog(cost, A_eq=matrix, b_eq=b).x, atol=1e-9
        )


@pytest.mark.slow
def test_a_coefficient_that_is_only_rounding_does_not_block_the_way(x64):
    angles = np.pi * np.arange(1000) / 500
    polygon = non_negative(lambda p: p[0] * np.cos(angles) + p[1] * np.sin(angles) + 1)
    result = gradtx.minimize(lambda p: p[1], [0.8, 0.5], constraints=polygon)
    assert result.status != "infeasible" and result.value == pytest.approx(-1, abs=1e-10)


def test_bad_constraints_are_refused():
    with pytest.raises(TypeError, match="equal_zero"):
        gradtx.minimize(jnp.square, 1, constraints=[{"type": "eq", "fun": jnp.sin}])
    with pytest.raises(TypeError, match=r"constraints\[0\] must return real numbers"):
        gradtx.minimize(jnp.square, 1, constraints=[non_negative(lambda x: x >= 1)])
    with pytest.raises(ValueError, match="constraints themselves"):
        method = gradtx.augmented_lagrangian(gradtx.lbfgs(), non_negative(jnp.sin))
        gradtx.minimize(jnp.square, 1, method=method)


@pytest.mark.parametrize(
    "inner", [optax.adam(0.02), gradtx.sgd(0.1), gradtx.lbfgs()], ids=["adam", "sgd", "lbfgs"]
)
@pytest.mark.slow
def test_a_flax_model_trains_under_a_constraint(inner):
    model = nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0))
    graph = nnx.graphdef(model)
    weights = lambda params: nnx.merge(graph, params)(jnp.eye(2))[:, 0]
    loss = lambda params: ((weights(params) - jnp.array([3, 4])) ** 2).sum() / 2
    in_disc = non_negative(lambda params: 1 - (weights(params) ** 2).sum())
    tx = gradtx.augmented_lagrangian(inner, in_disc, rate=0.05)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, jax.grad(loss)(nnx.state(model)), value_fn=loss)

    for _ in range(500):
        step(model, optimizer)
    assert_allclose(model.kernel[:, 0], [0.6, 0.8], atol=1e-3)
    assert_allclose(optimizer.opt_state["multipliers"][...], [2], rtol=1e-2)


CIRCLE, DISC = equal_zero(lambda p: 2 - p @ p), non_negative(lambda p: 2 - p @ p)


@pytest.mark.parametrize(
    ("loss", "point", "limits", "kind"),
    [
        (jnp.sum, [-1, -1], {"constraints": CIRCLE}, "minimum"),
        (jnp.sum, [1, 1], {"constraints": CIRCLE}, "maximum"),
        (jnp.sum, [1, -1], {"constraints": CIRCLE}, "not stationary"),
        (jnp.sum, [1, 1], {"constraints": DISC}, "not stationary"),
        (jnp.sum, [2, 1], {"constraints": DISC}, "infeasible"),
        (jnp.sum, [0, 0], {"bounds": (0, 1)}, "minimum"),
        (jnp.sum, [0, 1], {"bounds": (0, 1)}, "not stationary"),
        (lambda p: p[0] - p[1] ** 2, [0, 0], {"bounds": (0, 1)}, "saddle"),
    ],
)
@pytest.mark.slow
def test_classify_knows_the_limits(loss, point, limits, kind):
    assert classify(loss, point, **limits).kind == kind
