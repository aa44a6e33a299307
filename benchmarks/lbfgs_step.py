"""`scale_by_lbfgs` beside Optax's on many leaves. Ratios are gradtx over Optax."""

import jax
import jax.numpy as jnp
import optax
from timing import duration, print_machine, race, race_cold, row, table

import gradtx

TREES = {
    "100 leaves, 1M weights": [s for n in range(50) for s in ((128 + n % 3 * 32, 128), (128,))],
    "300 leaves, 2M weights": [s for n in range(150) for s in ((96 + n % 4 * 8, 128), (128,))],
}


def stepper(lib, stiffness):
    """Steps on a quadratic, so that every pair is a real one."""
    tx = lib.scale_by_lbfgs(10)

    @jax.jit(donate_argnums=0)
    def step(carry, stiffness):
        params, state = carry
        direction, state = tx.update(jax.tree.map(jnp.multiply, stiffness, params), state, params)
        return jax.tree.map(lambda p, d: p - 0.01 * d, params, direction), state

    params = jax.tree.map(jnp.ones_like, stiffness)
    box = [(params, jax.tree.map(jnp.copy, tx.init(params)))]

    def run():
        box[0] = step(box[0], stiffness)
        return box[0]

    return run


if __name__ == "__main__":
    print_machine()
    table(
        "Memory 10, float32, jitted with donation", "tree", "step", "ratio", "first call", "ratio"
    )
    for name, shapes in TREES.items():
        stiffness = [jax.random.uniform(jax.random.key(i), s) for i, s in enumerate(shapes)]
        runs = {lib: stepper(lib, stiffness) for lib in (gradtx, optax)}
        first, warm = race_cold(runs, rounds=1), race(runs)
        row(
            name,
            *(
                x
                for t in (warm, first)
                for x in (duration(t[gradtx]), f"{t[gradtx] / t[optax]:.2f}")
            ),
        )
