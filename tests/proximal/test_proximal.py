"""Proximal methods, against scikit-learn, closed forms and optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import projections
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import ElasticNet, Lasso, MultiTaskLasso

import gradtx as gx
from tests.support import descend, follow

X, Y = load_diabetes(return_X_y=True)
X, Y = X / X.std(0), (Y - Y.mean()) / Y.std()
EXACT = {"fit_intercept": False, "tol": 1e-13, "max_iter": 10**6}
fading = lambda rate: optax.cosine_decay_schedule(rate, 4000)


def squares(w, x=X, y=Y):
    return ((jnp.dot(x, w, precision="highest") - y) ** 2).sum() / (2 * len(x))


def assert_same_with_zeros(found, expected, atol):
    np.testing.assert_allclose(found, expected, atol=atol)
    np.testing.assert_array_equal(found == 0, expected == 0)


OPTIMIZERS = {
    "sgd": gx.sgd(0.1),
    "nesterov": gx.sgd(0.02, 0.9, nesterov=True),
    "clipped": gx.chain(gx.clip_by_global_norm(0.01), gx.sgd(0.1)),
    "scaled nadam": gx.skip_nonfinite(gx.chain(gx.scale(7), gx.nadam(fading(0.01)))),
    "adagrad": gx.adagrad(0.1),
    "adadelta": gx.adadelta(fading(1)),
    "lion": gx.lion(fading(0.003), weight_decay=0),
    "lamb": gx.lamb(fading(0.01)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_entrywise_optimizer_ends_at_the_elastic_net(name):
    tx = gx.chain(OPTIMIZERS[name], gx.prox_elastic_net(0.05, 0.05))
    expected = ElasticNet(0.1, l1_ratio=0.5, **EXACT).fit(X, Y).coef_
    assert_same_with_zeros(descend(squares, tx, jnp.full(10, 0.1), 4000), expected, 2e-4)


@pytest.mark.parametrize("tx", [gx.sgd(0.1), gx.adam(fading(0.01))], ids=["sgd", "adam"])
def test_group_lasso_is_right_in_each_metric(tx):
    y = np.stack([Y, 30 * X[:, 1] * X[:, 2] / 100 + X[:, 4] / 9], axis=1)
    expected = MultiTaskLasso(0.1, **EXACT).fit(X, y).coef_.T
    tx = gx.chain(tx, gx.prox_group_lasso(0.1, axis=1))
    found = descend(lambda w: squares(w, X, y), tx, jnp.ones((10, 2)), 4000)
    assert_same_with_zeros(found, expected, 1e-4)


def test_one_group_step_meets_its_optimality_condition_at_very_unequal_rates(x64):
    rng = np.random.default_rng(0)
    rates, z = 10 ** rng.uniform(-6, 3, (8, 300)), rng.normal(size=(8, 300))
    z *= rates ** rng.uniform(0, 1, 300)
    tx = gx.chain(gx.sgd(rates), gx.prox_group_lasso(2.0, axis=0))
    x = np.asarray(follow(tx, np.zeros((1, 8, 300)), z)[0])
    size, pull = np.linalg.norm(x, axis=0), (z - x) / rates
    assert 0 < (size == 0).sum() < 300 and (np.linalg.norm(pull[:, size == 0], axis=0) <= 2).all()
    np.testing.assert_allclose(pull[:, size > 0], 2 * x[:, size > 0] / size[size > 0], atol=1e-5)


def test_zeros_are_exact_and_small_steps_add_up_in_bfloat16():
    tx = gx.chain(gx.sgd(1e-3), gx.prox_l1(1.0, mask={"w": True, "b": False}))
    start = {"w": jnp.bfloat16([1, -0.3, 3]), "b": jnp.bfloat16([1, 1, 1])}
    path = follow(tx, {"w": jnp.zeros((1500, 3)), "b": jnp.zeros((1500, 3))}, start)
    assert path["w"][-1].tolist() == [0, 0, 1.5] and path["b"][-1].tolist() == [1, 1, 1]


def test_a_box_is_never_left_and_bad_gradients_stay_visible():
    tx = gx.chain(gx.adam(3.0), gx.project(projections.projection_box, 0.1, 7.3))
    gradients = {"w": np.random.default_rng(0).normal(size=(30, 200)).astype("f4")}
    path = follow(tx, gradients, {"w": jnp.ones(200)})["w"]
    assert np.float32(0.1) <= path.min() < 0.10001 and 7.2999 < path.max() <= np.float32(7.3)
    tx = gx.chain(gx.sgd(1), gx.project(projections.projection_box, 0, 1))
    assert not np.isfinite(follow(tx, jnp.array([[np.inf, np.nan]]), jnp.ones(2))).any()


def test_follows_optax_when_told_the_step_size():
    tx = optax.chain(optax.sgd(0.1), gx.prox_l1(0.05, step_size=0.1))
    expected = Lasso(0.05, **EXACT).fit(X, Y).coef_
    assert_same_with_zeros(descend(squares, tx, jnp.ones(10), 2000), expected, 1e-5)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ((gx.soap(1), gx.prox_l1(1)), "cannot tell the step size"),
        ((optax.adam(1), gx.prox_l1(1)), "cannot tell the step size"),
        ((gx.rmsprop(1, momentum=0.9), gx.prox_l1(1)), "cannot tell the step size"),
        ((gx.prox_l1(1), gx.sgd(1)), "must follow the learning rate"),
        ((gx.adam(1), gx.project(projections.projection_simplex)), "after an adaptive stage"),
        ((gx.sgd(1), gx.prox_group_lasso(1), gx.prox_l1(1)), "do not add up"),
        ((gx.sgd(1), gx.prox_group_lasso(1, axis=2)), "groups do not fit"),
        ((gx.sgd(1), gx.prox_l1(np.ones(3))), "strength has shape"),
    ],
)
def test_what_would_be_wrong_is_refused(stages, message):
    tx, params = gx.chain(*stages), jnp.ones((2, 2))
    with pytest.raises(ValueError, match=message):
        tx.update(params, tx.init(params), params)


@pytest.mark.slow
def test_lasso_path_on_unscaled_data_compiles_once(dtype, compilations):
    x, y = load_breast_cancer(return_X_y=True)
    x, y = x - x.mean(0), y - y.mean()
    loss = lambda w: squares(w, x, y)
    counts = []
    for strength in 1.0, 1e-2, 1e-3, 1e3:
        result = gx.minimize(loss, np.zeros(30), method=gx.proximal_gradient(gx.prox_l1(strength)))
        expected = Lasso(strength, **EXACT).fit(x, y).coef_
        assert result.success
        assert float(result.value) == pytest.approx(
            float(squares(expected, x, y) + strength * abs(expected).sum()),
            rel=10 * float(np.finfo(dtype).eps),
        )
        np.testing.assert_array_equal(result.params == 0, expected == 0)
        counts.append(len(compilations))
    assert len(set(counts)) == 1


@pytest.mark.slow
def test_minimize_counts_the_penalty_of_any_chain_and_keeps_bounds(x64):
    def loss(w):
        return jnp.where((w < 0).any(), jnp.nan, squares(w))

    method = gx.chain(gx.adam(0.01), gx.prox_l1(0.01))
    result = gx.minimize(loss, -np.ones(10), method=method, bounds=(0, None))
    assert result.success
    assert_same_with_zeros(result.params, Lasso(0.01, positive=True, **EXACT).fit(X, Y).coef_, 1e-8)


def test_minimize_refuses_a_penalty_that_it_cannot_see():
    method = optax.chain(optax.sgd(0.1), gx.prox_l1(0.05, step_size=0.1))
    with pytest.raises(ValueError, match="inside an Optax wrapper"):
        gx.minimize(jnp.cosh, 1.0, method=method)


@pytest.mark.slow
def test_a_loss_that_is_not_quadratic_on_the_simplex():
    costs = jnp.array([1.0, 2.0, 0.5, 4.0])
    method = gx.proximal_gradient(gx.project(projections.projection_simplex))
    result = gx.minimize(lambda p: p @ (costs + jnp.log(p)), [1, 1, 1, 1], method=method)
    assert result.success
    np.testing.assert_allclose(result.params, jax.nn.softmax(-costs), rtol=1e-4)


@pytest.mark.slow
def test_sparse_group_lasso_with_more_features_than_rows(x64):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(100, 600)), np.arange(600) // 6
    y = x[:, :9].sum(axis=1)
    method = gx.proximal_gradient(gx.prox_l1(0.05), gx.prox_group_lasso(0.2, labels=labels))
    result = gx.minimize(squares, np.zeros(600), args=(x, y), method=method)
    w, pull = (
        np.reshape(a, (100, 6)) for a in (result.params, x.T @ (y - x @ result.params) / 100)
    )
    pull, size = pull - np.clip(pull, -0.05, 0.05), np.linalg.norm(w, axis=1, keepdims=True)
    on = size[:, 0] > 0
    assert result.success and 0 < on.sum() < 20 and np.linalg.norm(pull[~on], axis=1).max() < 0.2
    np.testing.assert_allclose(pull[on], 0.2 * w[on] / size[on], atol=1e-7)


@pytest.mark.slow
def test_gradient_of_the_lasso_by_its_strength(x64):
    def fit(strength):
        result = gx.minimize(
            squares, np.zeros(10), method=gx.proximal_gradient(gx.prox_l1(strength))
        )
        return result.params, result.value

    w = Lasso(0.05, **EXACT).fit(X, Y).coef_
    on, expected = w != 0, np.zeros(10)
    expected[on] = -np.linalg.solve(X[:, on].T @ X[:, on] / len(X), np.sign(w[on]))
    by_params, by_value = jax.jacrev(fit)(0.05)
    np.testing.assert_allclose(by_params, expected, atol=1e-9)
    assert float(by_value) == pytest.approx(abs(w).sum())
