"""The second-order transformations, stepped by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose

import gradtx as gx
from tests.support import descend, step_on

SEARCHERS = [gx.lbfgs(), gx.bfgs(search=gx.backtracking_search()), gx.newton(), gx.newton_cg()]
each_searcher = pytest.mark.parametrize("tx", SEARCHERS, ids=lambda tx: repr(tx).split("(")[0])


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def textbook_inverse(pairs, start, self_scaled=False):
    s, y = start
    h = np.eye(len(s)) * (s @ y) / (y @ y)
    for index, (s, y) in enumerate(pairs):
        if self_scaled and index:
            h = h * max(1, s @ np.linalg.solve(h, s) / (s @ y))
        left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
        h = left @ h @ left.T + np.outer(s, s) / (s @ y)
    return h


@pytest.mark.parametrize(
    ("tx", "inverse"),
    [
        (gx.scale_by_lbfgs(3), lambda pairs: textbook_inverse(pairs[-3:], pairs[-1])),
        (gx.scale_by_bfgs(False), lambda pairs: textbook_inverse(pairs, pairs[0])),
        (gx.scale_by_bfgs(), lambda pairs: textbook_inverse(pairs, pairs[0], True)),
    ],
)
def test_quasi_newton_matches_the_textbook_update(tx, inverse, x64):
    rng = np.random.default_rng(0)
    a, x = rng.normal(size=(8, 6)), rng.normal(size=6)
    gradient = lambda x: a.T @ a @ x + x**3
    tree = lambda x: {"a": x[:4].reshape(2, 2), "b": x[4:]}
    state, pairs = tx.init(tree(x)), []
    for _ in range(12):
        # The count saturates in a long run, so nothing may depend on it.
        state["count"] = jnp.int32(2**31 - 1)
        g = gradient(x)
        direction, state = tx.update(tree(g), state, tree(x))
        direction = np.concatenate([direction["a"].ravel(), direction["b"]])
        assert_allclose(direction, inverse(pairs) @ g if pairs else g / np.linalg.norm(g), 1e-9)
        pairs.append((-0.5 * direction, gradient(x - 0.5 * direction) - g))
        x = x - 0.5 * direction


@pytest.mark.parametrize("damping", [0, 0.5])
def test_textbook_newton_step(damping):
    a, b = np.array([[3.0, 1.0], [1.0, 2.0]]), np.array([1.0, -1.0])
    tx = gx.chain(gx.scale_by_newton(damping), gx.scale_by_learning_rate(1))
    end = descend(lambda x: x @ a @ x / 2 - b @ x, tx, jnp.zeros(2), 1)
    assert_allclose(end, np.linalg.solve(a + damping * np.eye(2), b), 1e-6)


def test_newton_leaves_a_saddle_that_the_textbook_step_ends_on():
    loss = lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4 / 4
    plain = gx.chain(gx.scale_by_newton(), gx.scale(-1))
    assert_allclose(descend(loss, plain, jnp.array([1.0, 0]), 5), 0, atol=1e-7)
    for start in [1.0, 0.0], [0.0, 0.0]:
        assert_allclose(
            abs(descend(loss, gx.newton(), jnp.array(start), 20)), [0, 2**0.5], atol=1e-3
        )


@pytest.mark.slow
@each_searcher
def test_scale_of_the_loss_does_not_matter(tx, dtype):
    solve = lambda k, c: descend(lambda p: k * rosenbrock(p) + c, tx, jnp.array([-1.2, 1]), 150)
    solve = jax.jit(solve)
    for scale in 1e-12, 1.0, 1e12, 1e20:
        assert_allclose(solve(scale, 0.0), 1, rtol=1e-3)
    assert rosenbrock(solve(1.0, 1e6)) < 0.5


@pytest.mark.parametrize(
    "tx",
    [
        gx.lbfgs(search=gx.backtracking_search()),
        gx.chain(gx.scale_by_lbfgs(), gx.scale_by_learning_rate(1)),
        gx.chain(gx.scale_by_lbfgs(), gx.scale_by_learning_rate(0.1)),
        gx.chain(gx.scale_by_bfgs(), gx.scale_by_learning_rate(0.5)),
    ],
)
def test_negative_curvature_does_not_stall(tx):
    assert_allclose(descend(lambda x: x**4 / 4 - x**2 / 2, tx, jnp.float32(0.1), 300), 1, 1e-4)


@each_searcher
def test_no_step_raises_the_loss_and_convergence_ends_the_work(tx):
    step = jax.jit(lambda p, s, k, c: step_on(lambda x: k * x**2 + c * jnp.cosh(x - 1), tx)(p, s))
    for start, k, c in (1e-7, 1e8, 0.0), (3.0, 1.0, 1.0):
        x, state, losses, costs = jnp.float32(start), tx.init(start), [], []
        for _ in range(40):
            losses.append(k * x**2 + c * jnp.cosh(x - 1))
            x, state = step(x, state, k, c)
            costs.append(state["search"]["evaluations"])
        assert np.diff(losses).max() <= 1e-6 * losses[-1] and losses[-1] < losses[0] / 5
        assert max(costs[20:]) <= 1


def test_wolfe_conditions_hold(x64):
    tx, x = gx.chain(gx.scale(-1), gx.wolfe_search(0.01, 0.1)), jnp.array([-1.2, 1.0])
    step, state, grad = jax.jit(step_on(rosenbrock, tx)), tx.init(x), jax.grad(rosenbrock)
    for _ in range(20):
        new, state = step(x, state)
        s = new - x
        assert rosenbrock(new) <= rosenbrock(x) + 0.01 * grad(x) @ s < rosenbrock(x)
        assert abs(grad(new) @ s) <= 0.1 * abs(grad(x) @ s)
        x = new


def test_record_is_reused_only_at_its_own_point_for_its_own_loss():
    loss = lambda p, data: ((p - data) ** 4).sum()
    cached, data, x = gx.value_and_grad_from_state(loss), jnp.array([1.0, 2.0]), jnp.zeros(2)
    for tx in gx.lbfgs(), optax.chain(gx.lbfgs(), optax.scale(0.5)):
        value, grad = jax.value_and_grad(loss)(x, data)
        update, state = tx.update(
            grad, tx.init(x), x, value=value, grad=grad, value_fn=loss, data=data
        )
        state = state if isinstance(state, dict) else state[0]
        for batch in data, data[::-1]:
            assert_allclose(
                cached(x + update, batch, state=state)[0], loss(x + update, batch), 1e-6
            )
    state["search"]["value"] = jnp.float32(123)
    assert cached(x + 2 * update, data, state=state)[0] == 123


def test_newton_cg_preconditioner_and_gauss_newton(x64):
    stiffness = jnp.logspace(0, 10, 50)
    residuals = lambda x: stiffness**0.5 * (x - 1)
    loss = lambda x: (residuals(x) ** 2).sum() / 2
    for tx in (
        gx.newton_cg(stiffness),
        gx.newton_cg(lambda r: r / stiffness, gx.curvature.gauss_newton(residuals)),
    ):
        assert_allclose(descend(loss, tx, jnp.zeros(50), 1), 1)
    assert not np.allclose(descend(loss, gx.newton_cg(), jnp.zeros(50), 1), 1)


@each_searcher
def test_bad_use_is_explained_and_nan_is_visible(tx):
    x = jnp.ones(2)
    with pytest.raises(ValueError, match="value_fn=loss"):
        tx.update(x, tx.init(x), x)
    with pytest.raises(ValueError, match="state, params"):
        tx.update(x, tx.init(x), value_fn=jnp.sum)
    split, pair = optax.partition({0: tx, 1: gx.sgd(1)}, (0, 1)), (x, x)
    with pytest.raises(ValueError, match="close over"):
        split.update(pair, split.init(pair), pair, value_fn=lambda p: p[0] @ p[1])
    update, _ = jax.jit(lambda g: tx.update(g, tx.init(x), x, value_fn=lambda p: p @ p))(
        x * jnp.nan
    )
    assert np.isnan(update).all()


def test_eager_steps_compile_once_and_see_new_data(compilations):
    class Loss:
        centre = 1.0

        def at(self, x):
            return ((x - self.centre) ** 2).sum()

    loss, tx, x = Loss(), gx.newton(), jnp.zeros(2)
    state = tx.init(x)
    for centre in 1.0, 5.0:
        loss.centre = centre
        for count in range(4):
            compilations.clear()
            update, state = tx.update(2 * (x - loss.centre), state, x, value_fn=loss.at)
            x += update
            assert not compilations or (centre, count) == (1.0, 0)
        assert_allclose(x, loss.centre)


def test_memory_size_can_be_injected():
    tx = optax.inject_hyperparams(gx.lbfgs)(memory_size=4)
    x, state, step = jnp.array([-1.2, 1.0]), tx.init(jnp.ones(2)), jax.jit(step_on(rosenbrock, tx))
    for _ in range(60):
        x, state = step(x, state)
    assert_allclose(x, 1, 1e-3)


@pytest.mark.slow
@each_searcher
def test_trains_linen_and_nnx(tx):
    x = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2) ** [1, 2]
    mse = lambda prediction: ((prediction[:, 0] - x @ np.array([1, -2]) - 0.5) ** 2).mean()

    linen = nn.Dense(1)
    loss = lambda params: mse(linen.apply(params, x))
    params = linen.init(jax.random.key(0), x)
    state = TrainState.create(apply_fn=None, params=params, tx=gx.with_loss(tx, loss))
    step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))

    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def nnx_step(model, optimizer):
        value_fn = lambda params: mse(nnx.merge(nnx.graphdef(model), params)(x))
        optimizer.update(model, nnx.grad(lambda m: mse(m(x)))(model), value_fn=value_fn)

    for _ in range(25):
        state = step(state)
        nnx_step(model, optimizer)
    assert loss(state.params) < 1e-9 and mse(model(x)) < 1e-9


def test_weight_decay_before_a_search_is_refused():
    tx = gx.chain(gx.add_decayed_weights(0.1), gx.lbfgs())
    with pytest.raises(ValueError, match="add the penalty to the loss"):
        tx.update(1.0, tx.init(1.0), 1.0, value_fn=jnp.cosh)


@pytest.mark.parametrize("method", [gx.lbfgs, gx.bfgs])
def test_no_method_hops_round_its_minimum(method):
    def later_costs(k):
        step = step_on(lambda x: k * x**2 + jnp.cosh(x - 1), method())
        advance = lambda carry, _: (new := step(*carry), new[1]["search"]["evaluations"])
        return jax.lax.scan(advance, (jnp.float32(3), method().init(3.0)), length=40)[1][25:]

    assert not jax.vmap(later_costs)(jnp.linspace(0.1, 10, 300)).any()


@pytest.mark.parametrize(("rows", "uses"), [(10, 1), (2_000_000, 0)])
def test_dense_hessians_come_from_jax_hessian_where_memory_allows(rows, uses, monkeypatch):
    calls, hessian = [], jax.hessian
    monkeypatch.setattr(jax, "hessian", lambda fn: calls.append(1) or hessian(fn))
    x, grid = jnp.ones(7), jnp.linspace(0, 1, rows)
    loss = lambda x: (x**3).sum() + jnp.sin(x.sum() * grid).mean()
    expected = 6 * np.eye(7) - (grid**2 * jnp.sin(7 * grid)).mean()
    assert_allclose(gx.curvature.hessian(loss, x), expected, 1e-3)
    jax.eval_shape(step_on(loss, gx.newton()), x, gx.newton().init(x))
    assert len(calls) == 2 * uses
