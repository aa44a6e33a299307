"""`fit` and `sweep`."""

import itertools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradtx as gx
from gradtx.training.shuffle import shuffled

X = np.random.default_rng(0).normal(size=(50, 2))
Y = X @ [2, -1]
START = {"w": [0, 0], "frozen": jnp.int32(7)}


def loss(p, x, y):
    return ((x @ p["w"] - y) ** 2).mean()


def fit(*args, **options):
    return gx.fit(*args, **{"progress": False} | options)


@pytest.mark.parametrize("count", [1, 2, 5, 64, 1001])
def test_shuffle_is_a_fair_permutation(count):
    orders = jax.vmap(lambda seed: shuffled(jnp.arange(count), count, seed))(jnp.arange(2000))
    assert (np.sort(orders) == np.arange(count)).all()
    assert abs(orders.mean(axis=0) / count - (count - 1) / count / 2).max() < 0.04


@pytest.mark.parametrize("batch_size", [1, 7, None, 1000])
def test_every_example_is_used_once_an_epoch(batch_size):
    tally = lambda counts, rows: -counts[rows].sum()
    result = fit(tally, np.zeros(50), np.arange(50), gx.sgd(1), batch_size=batch_size, epochs=3)
    assert_array_equal(result.params, 3)
    assert result.steps == len(result.history.loss) == 3 * -(-50 // (batch_size or 50))


@pytest.mark.parametrize("tx", [gx.adam(0.1), optax.adam(0.1), optax.MultiSteps(gx.sgd(0.1), 2)])
def test_trains_and_evaluates(tx, capsys):
    result = gx.fit(loss, START, (X, Y), tx, batch_size=16, epochs=60, held_out=(X[:5], Y[:5]))
    assert result.status == "finished" and result.params["frozen"] == 7
    assert_allclose(result.params["w"], [2, -1], atol=1e-2)
    assert_array_equal(result.history.held_out_steps, 4 * np.arange(1, 61))
    assert result.held_out_loss == pytest.approx(float(loss(result.params, X[:5], Y[:5])), abs=1e-7)
    assert "240/240" in capsys.readouterr().err


def test_goes_on_exactly_as_an_unbroken_run():
    def noisy(p, x, y, *, key, state, train):
        x = x + train * jax.random.normal(key, x.shape)
        return loss(p, x, y), {"seen": state["seen"] + len(x)}

    tx = gx.adam(optax.linear_schedule(0.1, 0, 30))
    options = {"batch_size": 16, "held_out": (X, Y), "keep_params": True}
    fresh = options | {"model_state": {"seen": 0}, "seed": 3}
    whole = fit(noisy, START, (X, Y), tx, steps=24, **fresh)
    resumed = fit(
        noisy, fit(noisy, START, (X, Y), tx, steps=7, **fresh), (X, Y), tx, steps=17, **options
    )
    chex.assert_trees_all_equal(whole[:4], resumed[:4])
    assert whole.model_state["seen"] == 300 and whole.history.params["w"].shape == (25, 2)
    assert whole.held_out_loss == pytest.approx(float(loss(whole.params, X, Y)), 1e-5)
    other = fit(noisy, START, (X, Y), tx, steps=24, **fresh | {"seed": 4})
    assert (other.history.loss != whole.history.loss).all()


def test_skips_bad_steps_and_stops_a_diverged_run():
    result = fit(loss, START, (X, np.r_[np.nan, Y[1:]]), gx.sgd(0.1), batch_size=10, epochs=20)
    assert (result.status, result.skipped) == ("finished", 20)
    assert_allclose(result.params["w"], [2, -1], atol=1e-3)
    for rate in 1.5, 1e30, 3e38:
        result = fit(loss, START, (X, Y), gx.sgd(rate), steps=1000)
        assert result.status == "diverged" and result.steps < 100
        assert np.isfinite(result.params["w"]).all()


def test_iterables_and_interrupts():
    batches = [(X[i : i + 10], Y[i : i + 10]) for i in range(0, 50, 10)]
    whole = fit(loss, START, batches, gx.sgd(0.1), epochs=2)

    def impatient():
        yield from batches[:3]
        raise KeyboardInterrupt

    broken = fit(loss, START, impatient(), gx.sgd(0.1))
    assert (broken.status, broken.steps) == ("interrupted", 3)
    rest = fit(loss, broken, itertools.cycle(batches[3:] + batches[:3]), gx.sgd(0.1), steps=7)
    chex.assert_trees_all_equal(whole[:4], rest[:4])


@pytest.mark.parametrize("tx", [gx.lbfgs(), gx.newton(), optax.lbfgs()])
def test_second_order_needs_the_full_batch(tx):
    result = fit(loss, START, (X, Y), tx, steps=10)
    assert_allclose(result.params["w"], [2, -1], atol=1e-5)
    moved = fit(loss, result, (X, -Y), tx, steps=10)
    assert_allclose(moved.params["w"], [-2, 1], atol=1e-3)
    with pytest.raises(ValueError, match="noise"):
        fit(loss, START, (X, Y), tx, batch_size=10)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[1:]), {}, "unequal lengths.*50.*49"),
        ((X[:0], Y[:0]), {}, "no data"),
        (None, {}, "no data"),
        (iter([]), {}, "no data"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"batch_size": 2.5}, "batch_size"),
        ((X, Y), {"epochs": 1, "steps": 1}, "not both"),
        (iter([(X, Y)]), {"epochs": 2}, "only once"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(loss, START, data, gx.sgd(0.1), **options)


@pytest.mark.slow
def test_sweep_matches_fit_and_never_picks_a_diverged_run():
    options = {"batch_size": 16, "epochs": 3, "held_out": (X[:9], Y[:9]), "progress": False}
    grid = {
        "sgd": [1e30, 10, 0.01, 0.1],
        "adam": {"learning_rate": [0.001, 0.01], "nesterov": [False, True]},
    }
    for memory in None, 1:
        found = gx.sweep(
            loss, START, (X, Y), [gx.sgd, optax.adam], grid, seeds=2, memory=memory, **options
        )
        assert found.best.tx == gx.sgd(0.1)
        assert [trial.diverged for trial in found.trials] == [False] * 6 + [True] * 2
        assert found.edges == {"sgd": [], "adam": ["learning_rate"]}
        assert "edge in learning_rate" in str(found) and "diverged" in str(found)
        again = gx.fit(loss, START, (X, Y), found.best.tx, seed=1, **options)
        assert_allclose(found.best.losses[1], again.held_out_loss, 1e-4)
        assert_allclose(found.best.curves[1], again.history.loss, 1e-4)


def test_sweep_builds_starts_from_keys_and_refuses_bad_grids():
    start = lambda key: {"w": jax.random.normal(key, (2,))}
    found = gx.sweep(loss, start, (X, Y), gx.sgd, [10, 100], seeds=2, steps=30, progress=False)
    assert len(set(found.trials[0].curves[:, 0])) == 2
    with pytest.raises(ValueError, match="every run diverged"):
        _ = found.best
    with pytest.raises(ValueError, match="learning_rate"):
        gx.sweep(loss, START, (X, Y), gx.sgd, [0.1, -1])
    with pytest.raises(TypeError, match="uncalled"):
        gx.sweep(loss, START, (X, Y), gx.sgd(0.1), [0.1])


def test_goes_on_from_a_given_state_but_not_from_a_diverged_run():
    loss, tx, options = lambda p: p**2, gx.sgd(0.1, 0.9), {"steps": 10, "progress": False}
    first = gx.fit(loss, 1, (), tx, **options)
    by_state = gx.fit(loss, first.params, (), tx, opt_state=first.opt_state, **options)
    assert (
        by_state.params == gx.fit(loss, pickle.loads(pickle.dumps(first)), (), tx, **options).params
    )
    with pytest.raises(ValueError, match="diverged, so it cannot go on"):
        gx.fit(loss, first._replace(status="diverged"), (), tx, **options)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [gx.adam, gx.soap, optax.adam])
def test_sweep_skips_the_steps_that_fit_skips(optimizer):
    def counting(p, x, y, state):
        return ((x @ p["w"]).sum(1) - y).std(), state + y.mean()

    data, start = (X, np.where(np.arange(50) == 7, np.nan, Y)), {"w": np.eye(2, dtype="f4")}
    options = {"batch_size": 10, "epochs": 2, "held_out": (X, Y), "model_state": 0.0}
    found = gx.sweep(counting, start, data, optimizer, [0.01, 0.1], progress=False, **options)
    alone = fit(counting, start, data, found.best.tx, **options)
    assert alone.skipped == 2
    assert_allclose(found.best.curves[0], alone.history.loss, 1e-4)
    assert_allclose(found.best.loss, alone.held_out_loss, 1e-4)


@pytest.mark.parametrize("count", [1792, 1031])
def test_held_out_loss_is_the_mean_over_all_examples(count):
    x = np.random.default_rng(0).normal(size=(count, 2))
    options = {"batch_size": 10, "steps": 0, "held_out": (x, x[:, 0])}
    assert_allclose(
        fit(loss, START, (X, Y), gx.sgd(0.1), **options).held_out_loss, (x[:, 0] ** 2).mean(), 1e-5
    )
