"""Time to an error of 3e-8 on a physics-informed network with 2,497 weights and 64 residuals."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
from timing import duration, print_machine, row, seconds, table

import gradtx

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from poisson import Network, exact, second_derivative

NETWORK, UNSEEN, TARGET, MOST_STEPS = Network(48), np.linspace(-0.99, 0.99, 200), 3e-8, 1000


def residuals(params):
    return second_derivative(lambda x: NETWORK.apply(params, x)) - second_derivative(exact)


def error(params):
    return abs(jax.vmap(NETWORK.apply, (None, 0))(params, UNSEEN) - exact(UNSEEN)).max()


SOLVERS = {
    "least_squares": functools.partial(gradtx.least_squares, residuals),
    "bfgs()": functools.partial(
        gradtx.minimize, lambda p: (residuals(p) ** 2).mean(), method=gradtx.bfgs()
    ),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_machine()
    start = NETWORK.init(jax.random.key(0), np.zeros(()))
    table(f"In {MOST_STEPS} steps", "solver", "least error", "steps to the target", "time")
    for name, solve in SOLVERS.items():
        path = solve(start, history="params", max_steps=MOST_STEPS).history.params
        errors = jax.lax.map(error, path)
        steps = int(np.argmax(errors <= TARGET))
        run = functools.partial(solve, start, max_steps=steps or MOST_STEPS)
        row(
            name,
            f"{errors.min():.1e}",
            steps or "not reached",
            duration(min(seconds(run), seconds(run))),
        )
