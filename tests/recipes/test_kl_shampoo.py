"""`kl_shampoo` against a float64 NumPy statement, and over long or hard runs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradtx as gx
from tests.support import follow, refreshes, updates_for

RNG = np.random.default_rng(0)


def statement(gradients, factored=(True, True), b1=0.85, b2=0.9, every=3):
    """With the momentum and the moments in the original basis and units, and NumPy's QR."""
    eyes = [np.eye(n) for n in gradients[0].shape]
    mean, moments, bases = 0, [0 * eye for eye in eyes], list(eyes)
    in_basis = lambda side: bases[side].conj().T @ moments[side] @ bases[side]

    def power(side, exponent):
        values = np.diag(in_basis(side)).real
        values = values / (values.mean() or 1) + 1e-4
        values = values / np.exp(np.log(values).mean()) + 0.15
        return bases[side] * values**exponent @ bases[side].conj().T

    for t, g in enumerate(gradients):
        news = g @ power(1, -1) @ g.conj().T, g.conj().T @ power(0, -1) @ g
        moments = [b2 * old + (1 - b2) * new for old, new in zip(moments, news, strict=True)]
        mean = b1 * mean + (1 - b1) * g
        step = power(0, -0.7) @ (mean + (1 - b1) / 2 * (g - mean)) @ power(1, -0.7)
        yield -0.2 * step / np.sqrt(np.mean(abs(step) ** 2))
        for side in np.flatnonzero(factored) if t in refreshes(len(gradients), every) else ():
            bases[side] = bases[side][:, np.argsort(-np.diag(in_basis(side)).real)]
            moment, eye = in_basis(side), eyes[side]
            ridge = 1e-4 * np.trace(moment) / len(eye)
            bases[side] = bases[side] @ np.linalg.qr(moment * (0.99 + 0.01 * eye) + ridge * eye)[0]


def test_is_its_statement_for_every_role(x64):
    normal = lambda *shape: RNG.normal(0.2, size=(30, *shape)) * np.geomspace(1, 9, shape[-1])
    gradients = {
        "tall": normal(5, 4),
        "complex": normal(4, 5) + 1j * normal(4, 5),
        "embedding": normal(131, 3),  # A prime number of rows, which get no basis.
        "bias": normal(4),
    }
    zeros = jax.tree.map(lambda g: 0 * g[0], gradients)
    expected = {
        "tall": np.array([*statement(gradients["tall"])]),
        "complex": np.array([*statement(gradients["complex"])]),
        "embedding": 4 * np.array([*statement(gradients["embedding"], (False, True))]),
        "bias": updates_for(optax.nadam(0.5, 0.85, 0.9, 0), gradients["bias"], zeros["bias"]),
    }
    found = updates_for(gx.kl_shampoo(1, eps=0, every=3), gradients, zeros)
    chex.assert_trees_all_close(found, expected, atol=1e-9, rtol=0)


def test_a_layer_with_few_outputs_takes_shorter_steps_in_either_layout():
    shapes = {"kernel": (128, 3), "weight": (3, 128), "w": (36, 2), "W": (3, 128)}
    gradients = {name: RNG.normal(size=(1, *shape)) for name, shape in shapes.items()}
    steps = updates_for(gx.kl_shampoo(1), gradients, jax.tree.map(lambda g: 0 * g[0], gradients))
    sizes = {name: float(np.sqrt((x**2).mean())) for name, x in steps.items()}
    assert sizes == pytest.approx({"kernel": 0.02, "weight": 0.02, "w": 0.05, "W": 0.2}, 1e-2)


def test_float32_follows_the_statement_through_a_gradient_of_1e20():
    gradients = RNG.normal(0.3, size=(1500, 4, 5))
    gradients[3] *= 1e20
    found = updates_for(gx.kl_shampoo(1), np.float32(gradients), jnp.zeros((4, 5)))
    assert_allclose(found[:4], [*statement(gradients[:4], every=15)], atol=0.01)
    assert_allclose(np.sqrt((found[-100:] ** 2).mean(axis=(1, 2))), 0.2, 0.01)
    assert (found[-100:].mean(axis=0) < 0).mean() > 0.9


def test_bases_stay_orthogonal_under_gradients_of_rank_one():
    tx, zeros = gx.kl_shampoo(1, every=1), jnp.zeros((48, 64))
    rows, columns = np.ones((48, 1), "f4"), np.float32(RNG.normal(size=(2000, 1, 64)) + 30)
    step = lambda state, column: tx.update(rows * column, state, zeros)[::-1]
    state, updates = jax.lax.scan(step, tx.init(zeros), columns)
    assert_allclose(np.sqrt((updates**2).mean(axis=(1, 2))), 0.2, 0.01)
    (basis,) = np.float64(state["blocks"]["/"]["bases"]["right"])
    assert_allclose(basis.T @ basis, np.eye(64), atol=1e-5)


def test_starts_afresh_after_thousands_of_zeros():
    gradients = jnp.zeros((4001, 4, 5)).at[::4000].set(RNG.normal(size=(4, 5)))
    sizes = abs(updates_for(gx.kl_shampoo(1, b1=0.97), gradients, jnp.zeros((4, 5)))) ** 2
    assert_allclose(sizes.mean(axis=(1, 2)), 0.04 * (np.arange(4001) % 4000 == 0), 0.01)


def test_small_steps_add_up_in_bfloat16():
    run = lambda dtype: follow(gx.kl_shampoo(1e-3), jnp.ones((1000, 2, 2)), jnp.ones((2, 2), dtype))
    assert_allclose(np.float32(run(jnp.bfloat16)[-1]), run(jnp.float32)[-1], atol=2**-8)


def test_a_large_model_is_stepped_a_few_blocks_at_a_time():
    gradients = np.float32(RNG.normal(size=(2, 256, 64, 64)))
    tx, zeros = gx.kl_shampoo(1), {"experts": jnp.zeros((256, 64, 64))}
    together = updates_for(tx, {"experts": gradients}, zeros)["experts"]
    assert_allclose(together[:, -1], [*statement(np.float64(gradients[:, -1]))], atol=0.01)

    params = {"experts": jax.ShapeDtypeStruct((16, 512, 2048), "f4")}
    step = jax.jit(tx.update, donate_argnums=1)
    program = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    if jax.default_backend() == "cpu":
        assert program.memory_analysis().temp_size_in_bytes < 2 * 4 * 16 * 512 * 2048


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((64, 256), "(64 × 256) in blocks of 64 × 128"),
        ((768, 8), "(768 × 8) in blocks of 128 × 8"),
        ((50_304, 768), "(50304 × 768) in blocks of 50304 × 384, rows unfactored"),
        ((1031, 1033), "(1031 × 1033), rows unfactored, columns unfactored"),
    ],
)
def test_long_sides_are_cut_or_left_diagonal(shape, view):
    assert f": {view}\n" in gx.describe(gx.kl_shampoo(1), jax.ShapeDtypeStruct(shape, "f4"))
