"""How many evaluations each method needs to reach the loss of 5,000 steps of `optax.lbfgs`."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from timing import duration, print_machine, row, seconds, table

import gradtx

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from poisson import initial_params, loss


def optax_run(params, steps=5000):
    tx, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(carry, _):
        params, state = carry
        value, grad = evaluate(params, state=state)
        update, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        evaluations = optax.tree.get(state, "num_linesearch_steps")
        return (optax.apply_updates(params, update), state), evaluations

    (params, _), evaluations = jax.lax.scan(step, (params, tx.init(params)), length=steps)
    return loss(params), evaluations.sum()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_machine()
    peer = jax.jit(optax_run)
    table("Evaluations and warm time", "seed", "target loss", "optax.lbfgs", "bfgs()", "plain BFGS")
    counts = []
    for seed in range(12):
        params = initial_params(seed)
        target, evaluations = peer(params)
        counts.append(evaluations)
        cells = [f"{evaluations}, {duration(seconds(lambda params=params: peer(params)))}"]
        for method in gradtx.bfgs(), gradtx.bfgs(self_scaled=False):
            values = gradtx.minimize(loss, params, method=method, history=True).history.value
            steps = int(np.argmax(values <= target))
            run = lambda p=params, m=method, n=steps: gradtx.minimize(
                loss, p, method=m, max_steps=n
            )
            counts.append(run().evaluations if steps else np.inf)
            cells.append(f"{counts[-1]}, {duration(seconds(run))}" if steps else "not reached")
        row(seed, f"{target:.1e}", *cells)
    for name, summary in ("least", np.min), ("median", np.median), ("most", np.max):
        row(name, "", *summary(np.reshape(counts, (-1, 3)), axis=0))
