"""State survives being saved, in another process, on other devices and in later releases."""

import pickle
import subprocess
import sys
from pathlib import Path

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import gradtx as gx
from tests.catalogue import CATALOGUE
from tests.saved_runs import METHODS, begin, loss, train
from tests.support import descend, muon_direction, updates_for

ROOT = Path(__file__).parent.parent
FADING = optax.linear_schedule(0.08, 0, 200)
COMMAND = sys.executable, "-m", "tests.saved_runs"


def muons_next(run):
    """The file's own record is of other polynomials. This goes on from its momentum."""
    gradient = jax.grad(loss, allow_int=True)(run["params"])["w"]
    weights, mean = run["params"]["w"], 0.95 * run["state"]["mean"]["w"] + 0.05 * gradient
    ahead = 0.95 * mean / (1 - 0.95**4) + 0.05 * gradient / (1 - 0.95**3)
    return weights - 0.05 * (muon_direction(np.float64(ahead)) + 1e-4 * weights)


def read(name):
    return flax.serialization.msgpack_restore((ROOT / "tests" / name).read_bytes())


@pytest.mark.slow
def test_each_format_restores_and_goes_on_bit_for_bit_in_a_new_process(tmp_path):
    old, recorded, expected = read("format_1.msgpack"), read("format_2.msgpack"), {}
    assert recorded.keys() == set(METHODS) > old.keys()
    with ocp.StandardCheckpointer() as checkpointer:
        for name in METHODS:
            step, fresh = begin(name)
            chex.assert_trees_all_equal_shapes_and_dtypes(
                flax.serialization.to_state_dict(fresh), recorded[name]["run"]
            )
            run = jax.device_put(flax.serialization.from_state_dict(fresh, recorded[name]["run"]))
            after = step(run)
            follows = recorded[name]["next"]["w"]
            np.testing.assert_allclose(after["params"]["w"], follows, 1e-4, err_msg=name)
            expected[name] = flax.serialization.to_bytes([after, after])
            (tmp_path / f"{name}.saved").write_bytes(flax.serialization.to_bytes(run))
            checkpointer.save(tmp_path / name, run)
            if name in old:
                params, saved = old[name]["run"]["params"], old[name]["run"]["state"]
                state = gx.restore_state(saved, CATALOGUE[name](), params)
                assert_holds_all(state, saved)
                run = jax.device_put({"params": params, "state": state})
                follows = muons_next(run) if name == "muon" else old[name]["next"]["w"]
                np.testing.assert_allclose(step(run)["params"]["w"], follows, 1e-4, err_msg=name)
    subprocess.run([*COMMAND, "resume", tmp_path], cwd=ROOT, check=True)
    assert {name: (tmp_path / f"{name}.resumed").read_bytes() for name in METHODS} == expected


def assert_holds_all(state, saved):
    """Every saved number is in the state. The remainder has fewer digits there."""
    entries = lambda tree: np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(tree)])
    exact = lambda tree: entries({key: x for key, x in tree.items() if key != "remainder"})
    assert set(exact(saved)) <= set(exact(state))
    np.testing.assert_allclose(entries(state["remainder"]), entries(saved["remainder"]), 2**-7)


@pytest.mark.parametrize("name", ["adam", "soap", "lbfgs"])
def test_update_takes_format_1_as_it_is(name):
    recorded = read("format_1.msgpack")[name]
    after = begin(name)[0](recorded["run"])["params"]["w"]
    np.testing.assert_allclose(after, recorded["next"]["w"], 1e-4)


@pytest.mark.parametrize("name", ["soap", "shampoo", "muon"])
def test_format_1_goes_on_with_the_views_that_it_was_saved_with(name):
    """Version 0.1 read this scanned model from its shapes, and saved two steps and the third."""
    recorded = read("format_1_scanned.msgpack")
    params, gradients, saved = recorded["params"], recorded["gradients"], recorded[name]

    def resume(tx):
        return jax.jit(tx.update)(gradients, saved["state"], params)

    updates, state = resume(getattr(gx, name)(1, matrices="shape"))
    if name == "muon":  # Its polynomials are not those of 0.1, but what it remembers is the same.
        chex.assert_trees_all_close(state, saved["next_state"], atol=1e-6)
    else:
        chex.assert_trees_all_close(updates, saved["updates"], atol=1e-4)
    with pytest.raises(ValueError, match="state"):
        resume(getattr(gx, name)(1))


def test_a_fit_that_version_0_1_pickled_goes_on():
    saved = pickle.loads((ROOT / "tests/fit_0.1.pickle").read_bytes())
    run = lambda start, steps: gx.fit(
        jnp.square, start, (), gx.adam(0.1), steps=steps, progress=False
    )
    chex.assert_trees_all_close(run(saved, 4)[:4], run(1, 7)[:4], rtol=1e-6)


@pytest.mark.slow
def test_a_killed_run_resumes(tmp_path):
    with subprocess.Popen(
        [*COMMAND, "train", tmp_path], cwd=ROOT, stdout=subprocess.PIPE
    ) as process:
        assert b"step 4\n" in process.stdout
        process.kill()
    assert 0 < ocp.CheckpointManager(tmp_path).latest_step() < 12
    step, unbroken = begin("soap")
    for _ in range(12):
        unbroken = step(unbroken)
    chex.assert_trees_all_equal(train(tmp_path), unbroken)


@pytest.mark.parametrize("tx", [gx.adam(1), gx.soap(1), gx.scale_by_lbfgs(2)])
def test_orbax_restores_onto_other_devices(tx, tmp_path):
    def on(count):
        mesh = jax.make_mesh((count,), ("m",), (AxisType.Auto,), devices=jax.devices("cpu")[:count])
        return jax.device_put(
            {"w": jnp.arange(64.0).reshape(8, 8)}, NamedSharding(mesh, P(None, "m"))
        )

    _, state = tx.update(on(4), tx.init(on(4)), on(4))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        # Under jit, the scalars too are placed on the new mesh.
        restored = checkpointer.restore(tmp_path / "state", jax.jit(tx.init)(on(2)))
    chex.assert_trees_all_equal(*jax.device_get((restored, state)))
    assert len(tx.update(on(2), restored, on(2))[0]["w"].devices()) == 2


@pytest.mark.parametrize("tx", [gx.adam(1), gx.soap(1), gx.kl_shampoo(1), gx.lbfgs(), gx.bfgs()])
def test_state_for_other_shapes_is_refused(tx):
    params = jnp.ones((3, 3))
    for other in jnp.ones((1, 3)), jnp.ones((2, 2)):
        with pytest.raises(ValueError, match="state"):
            tx.update(params, tx.init(other), params, value_fn=jnp.sum)


def test_takes_over_from_optax(x64):
    params, schedule = {"w": jnp.arange(3.0)}, optax.linear_schedule(0.1, 0, 10)
    peer, tx = optax.chain(optax.clip(9), optax.adamw(schedule)), gx.adamw(schedule)
    state = peer.init(params)
    for k in 1, -2, 3:
        _, state = peer.update({"w": k * params["w"]}, state, params)
    ours = tx.update(params, gx.from_optax(state, tx, params), params)[0]
    chex.assert_trees_all_close(ours, peer.update(params, state, params)[0], rtol=1e-12)
    with pytest.raises(ValueError, match="Adam's buffers"):
        gx.from_optax(state, gx.soap(1), params)


def test_bfloat16_buffers_do_not_stall():
    for tx in gx.in_bfloat16(gx.scale_by_ema(0.999)), gx.in_bfloat16(gx.running_rms(0.999)):
        end = updates_for(tx, jnp.ones((8000, 500)), jnp.zeros(500))[-1]
        assert end.mean() == pytest.approx(1, abs=0.005)
    state = gx.adam(1, mu_dtype=jnp.bfloat16).init(jnp.zeros(2))
    assert (state["mean"].dtype, state["rms"].dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx", [gx.soap(FADING), gx.shampoo(FADING), gx.kl_shampoo(FADING), gx.lbfgs()], ids=repr
)
def test_factors_and_history_work_in_bfloat16(tx):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 12)) @ np.diag(np.geomspace(0.1, 1, 12)) @ rng.normal(size=(12, 12))
    loss, start = lambda w: ((x @ w) ** 2).mean(), jnp.float32(rng.normal(0, 0.3, (12, 20)))
    assert gx.state_bytes(gx.in_bfloat16(tx), start) < 0.62 * gx.state_bytes(tx, start)
    assert loss(descend(loss, gx.in_bfloat16(tx), start, 200)) < 1e-3 * loss(start)


@pytest.mark.slow
def test_bfloat16_adam_reaches_float32s_loss_within_the_spread_of_seeds():
    x, y = load_digits(return_X_y=True)
    start = lambda key: {"a": jax.random.normal(key, (64, 32)) / 8, "b": jnp.zeros((32, 10))}
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    loss = lambda p, x, y: cross_entropy(jnp.tanh(x @ p["a"]) @ p["b"], y).mean()
    pair = {"wide": gx.adam, "narrow": lambda learning_rate: gx.in_bfloat16(gx.adam(learning_rate))}
    options = {"seeds": 4, "batch_size": 32, "steps": 2000, "progress": False}
    found = gx.sweep(loss, start, (x[:1792] / 16, y[:1792]), pair, [1e-3], **options).winners
    assert abs(found["narrow"].loss - found["wide"].loss) < np.ptp(found["wide"].losses)


def test_takes_over_inside_optaxs_wrappers(x64):
    def wrapped(library):
        trained = library.chain(library.clip_by_global_norm(1), library.adamw(0.1))
        parts = optax.partition({"w": trained, "b": optax.set_to_zero()}, {"w": "w", "b": "b"})
        return optax.MultiSteps(parts, 2)

    params, peer = {"w": jnp.arange(3.0), "b": jnp.ones(2)}, wrapped(optax)
    state, update = peer.init(params), jax.jit(peer.update)
    for k in 1.0, -2.0, 3.0:
        _, state = update(optax.tree.scale(k, params), state, params)
    tx = gx.skip_nonfinite(wrapped(gx))
    ours = tx.update(params, gx.from_optax(state, tx, params), params)[0]
    chex.assert_trees_all_close(ours, update(params, state, params)[0], rtol=1e-12)
    assert ours["w"].any()
    with pytest.raises(ValueError, match="same Optax wrappers"):
        gx.from_optax(state, gx.adamw(0.1), params)
