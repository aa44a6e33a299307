"""`fit` and `sweep` on nnx and Equinox models, with metrics, callbacks and checkpoints."""

import subprocess
import sys
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import gradtx as gx
from tests.saved_fits import Network, X, Y, arrays, loss_of, train

BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 32, 8)]
line = lambda w, x, y: ((x @ w - y) ** 2).mean()


def fit(*args, **options):
    return gx.fit(*args, progress=False, **options)


def test_an_nnx_model_trains_as_in_a_loop_of_ones_own():
    model, tx = Network(nnx.Rngs(0)), gx.adamw(0.05, weight_decay=0.5)
    metrics = {"error": lambda model, x, y: abs(model(x) - y).mean()}
    options = {"held_out": (X, Y), "evaluate_every": 4, "metrics": metrics}
    first = fit(loss_of, model, BATCHES, tx, **options)
    result = fit(loss_of, first, BATCHES, tx, epochs=2, **options)

    optimizer = nnx.Optimizer(model, optax.adamw(0.05, weight_decay=0.5), wrt=nnx.Param)
    step = nnx.jit(lambda m, o, *batch: o.update(m, nnx.grad(loss_of)(m, *batch)))
    for batch in 3 * BATCHES:
        step(model, optimizer, *batch)
    chex.assert_trees_all_close(arrays(result.params), arrays(model), atol=1e-4)
    assert not result.params.dropout.deterministic and result.model_state is None
    model.eval()
    assert result.held_out_loss == pytest.approx(float(loss_of(model, X, Y)), 1e-3)
    assert result.metrics == pytest.approx({"error": float(metrics["error"](model, X, Y))}, 1e-3)
    assert len(result.history.metrics["error"]) == 3 and ", error " in repr(result)


def test_batch_statistics_are_neither_trained_nor_decayed():
    x, loss = np.float32([[4], [6]]), lambda model, x: model(x).sum()
    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    trained = fit(loss, model, x, gx.adamw(0.1, weight_decay=1), steps=20).params
    assert_allclose([trained.mean[0], trained.var[0]], [5 * (1 - 0.99**20), 1], 1e-5)
    assert model.mean[0] == 0


def test_an_equinox_model_keeps_its_settings_and_is_evaluated_without_dropout():
    class Model(eqx.Module):
        linear: eqx.nn.Linear
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout

        def __call__(self, x, state, key):
            x, state = self.norm(x, state)
            return self.linear(self.dropout(x, key=key))[0], state

    def loss(model, x, y, state, key):
        mapped = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
        outputs, state = mapped(x, state, jax.random.split(key, len(x)))
        return ((outputs - y) ** 2).mean(), state

    linear, dropout = eqx.nn.Linear(3, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5)
    model = Model(linear, eqx.nn.BatchNorm(3, "batch", mode="batch"), dropout)
    state, tx = eqx.nn.State(model), optax.adamw(0.05, weight_decay=0.5)
    model = eqx.nn._stateful.delete_init_state(model)
    result = fit(loss, model, (X, Y), tx, steps=3, model_state=state, held_out=(X, Y))

    opt_state, key = tx.init(eqx.filter(model, eqx.is_inexact_array)), jax.random.key(0)
    gradient = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))
    for step in 1, 2, 3:
        grads, state = gradient(model, X, Y, state, jax.random.fold_in(key, step))
        updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, eqx.is_inexact_array))
        model = eqx.apply_updates(model, updates)
    assert result.params.dropout.p == 0.5 and not result.params.dropout.inference
    assert_allclose(result.params.linear.weight, model.linear.weight, atol=1e-5)
    expected = loss(eqx.nn.inference_mode(model), X, Y, state, key)[0]
    assert result.held_out_loss == pytest.approx(float(expected), 1e-4)


def test_sweep_takes_a_model_and_skips_what_it_has_saved(tmp_path, compilations):
    make, seen = lambda key: Network(nnx.Rngs(key)), []
    metrics = {"mean": lambda model, x, y: model(x).mean()}
    options = {"steps": 5, "held_out": (X, Y), "metrics": metrics, "progress": False}
    run = lambda rates, data=(X, Y): gx.sweep(
        loss_of, make, data, gx.sgd, rates, callback=seen.append, checkpoint=tmp_path, **options
    )
    found = run([0.01, 0.1])
    alone = gx.fit(loss_of, make(jax.random.key(0)), (X, Y), found.best.tx, **options)
    assert_allclose(found.best.curves[0], alone.history.loss, 1e-4)
    assert_allclose(found.best.metrics["mean"], alone.metrics["mean"], 1e-4)
    assert len(seen) == 2 and "mean" in str(found)
    compilations.clear()
    assert str(run([0.01, 0.1])) == str(found) and not compilations
    assert run([0.01, 0.1], (X, -Y)).best.loss != found.best.loss


def test_sweep_takes_a_factory_that_looks_at_its_rate():
    warmed = lambda rate: gx.adam(optax.warmup_cosine_decay_schedule(0, rate, 2, 10))
    found = gx.sweep(jnp.square, 1.0, (), warmed, [0.01, 0.1], steps=10, progress=False)
    assert [trial.settings["rate"] for trial in found.trials] == [0.1, 0.01]


def test_a_callback_sees_each_evaluation_and_can_stop_the_run():
    seen = []

    def callback(so_far):
        seen.append((so_far.steps, so_far.held_out_loss))
        return so_far.steps == 12

    options = {"steps": 100, "held_out": (X, Y), "evaluate_every": 4, "callback": callback}
    result = fit(line, np.zeros(3), (X, Y), gx.sgd(0.01), **options)
    assert (result.status, result.steps) == ("stopped", 12)
    assert seen == list(zip([4, 8, 12], result.history.held_out.tolist(), strict=True))


@pytest.mark.slow
def test_a_killed_run_equals_an_unbroken_one(tmp_path):
    command, root = [sys.executable, "-m", "tests.saved_fits", tmp_path], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as process:
        assert b"step 18\n" in process.stdout
        process.kill()
    seen = []
    resumed, whole = train(tmp_path, lambda so_far: seen.append(so_far.steps)), train(None)
    assert 3 < seen[0] <= 21 and resumed.steps == 30
    for result in resumed, train(tmp_path):
        chex.assert_trees_all_equal(arrays(result.params), arrays(whole.params))
        chex.assert_trees_all_equal(result[1:4], whole[1:4])
    with pytest.raises(ValueError, match="another optimizer"):
        fit(loss_of, Network(nnx.Rngs(0)), (X, Y), gx.adam(1), checkpoint=tmp_path)


def test_a_stream_resumes_at_its_next_batch(tmp_path):
    run = lambda **options: fit(line, np.zeros(3), BATCHES, gx.sgd(0.01), **options)
    run(steps=3, checkpoint=tmp_path)
    assert_array_equal(run(steps=9, checkpoint=tmp_path).history.loss, run(steps=9).history.loss)


@pytest.mark.parametrize("held_out", [None, (X, Y)])
def test_orbax_saves_a_result(held_out, tmp_path):
    run = lambda start, steps: fit(
        line, start, (X, Y), gx.adam(0.1), steps=steps, held_out=held_out
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "fit", run(np.zeros(3), 4))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "fit", run(np.zeros(3), 1))
    assert restored.status == "finished" and restored.steps == 4
    chex.assert_trees_all_equal(run(restored, 3)[:4], run(np.zeros(3), 7)[:4])


def test_data_that_run_out_or_are_masked_are_no_success():
    class Once:
        def __init__(self):
            self.batches = iter(BATCHES)

        def __iter__(self):
            yield from self.batches

    for data, length in (Once(), {"epochs": 10}), (iter(BATCHES), {"steps": 30}):
        result = fit(line, np.zeros(3), data, gx.sgd(0.01), **length)
        assert (result.status, result.steps) == ("out of data", 4)
    assert fit(line, np.zeros(3), iter(BATCHES), gx.sgd(0.01), steps=4).status == "finished"
    mean = lambda m, x: ((m - x) ** 2).mean()
    with pytest.raises(ValueError, match="masked entries"):
        fit(mean, 0, np.ma.masked_equal([1, 1, -999], -999), gx.sgd(0.5))
    assert fit(mean, 0, np.ma.masked_equal([1, 1], -999), gx.sgd(0.5)).params == 1


@pytest.mark.parametrize(
    "tx",
    [gx.schedule_free_adamw(0.1), optax.contrib.schedule_free_adamw(0.1)],
    ids=["own", "optax"],
)
def test_fit_returns_the_average_and_goes_on_from_the_last_parameters(tx):
    run = lambda start, steps: fit(line, start, (X, Y), tx, steps=steps, held_out=(X, Y))
    result = run(run(np.zeros(3), 4), 6)
    peer, params = optax.contrib.schedule_free_adamw(0.1), jnp.zeros(3)
    state, update = peer.init(params), jax.jit(peer.update)
    for _ in range(10):
        updates, state = update(jax.grad(line)(params, X, Y), state, params)
        params += updates
    assert_allclose(result.params, optax.contrib.schedule_free_eval_params(state, params), 1e-4)
    assert result.held_out_loss == pytest.approx(float(line(result.params, X, Y)), 1e-5)
