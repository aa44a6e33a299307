"""gradtx and its peers behind one interface, each at the settings that solve the most.

Each builder takes a loss of one array and returns `solve(start) -> (point, success)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

import gradtx

MAX_STEPS = 2000


def ours(method=None):
    def build(loss, bounds=None):
        def solve(start):
            result = gradtx.minimize(loss, start, method=method, bounds=bounds)
            return result.params, result.success

        return jax.jit(solve)

    return build


def from_scipy(method, **options):
    def build(loss, bounds=None):
        both, hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))
        extra = {"hess": lambda x: np.asarray(hessian(x))} if method == "trust-exact" else {}
        if bounds is not None:
            extra["bounds"] = scipy.optimize.Bounds(*bounds)

        def solve(start):
            try:
                result = scipy.optimize.minimize(
                    lambda x: tuple(map(np.asarray, both(x))),
                    np.asarray(start),
                    jac=True,
                    method=method,
                    options=options | {"maxiter": MAX_STEPS},
                    **extra,
                )
            except (ValueError, np.linalg.LinAlgError):  # It met a NaN.
                return start, False
            return result.x, result.success

        return solve

    return build


def optax_lbfgs(loss):
    """Optax has no stopping rule: run until the gradient is tiny or the loss stops falling."""
    tx, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(carry):
        x, state, _, count = carry
        value, grad = evaluate(x, state=state)
        update, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        falling = (optax.tree.get(state, "value") < value) & (abs(grad).max() > 1e-12)
        return x + update, state, falling, count + 1

    def solve(start):
        going = lambda carry: carry[2] & (carry[3] < MAX_STEPS)
        x, _, falling, _ = jax.lax.while_loop(going, step, (start, tx.init(start), True, 0))
        return x, ~falling

    return jax.jit(solve)


def optimistix_bfgs(loss):
    def solve(start):
        solver = optimistix.BFGS(rtol=1e-12, atol=1e-12)
        # Its steps are single evaluations, so it is allowed more of them.
        solution = optimistix.minimise(
            lambda x, _: loss(x), solver, jnp.asarray(start), max_steps=5 * MAX_STEPS, throw=False
        )
        return solution.value, solution.result == optimistix.RESULTS.successful

    return jax.jit(solve)


SOLVERS = {
    "gradtx": ours(),
    "gradtx-bfgs": ours(gradtx.bfgs()),
    "gradtx-plain-bfgs": ours(gradtx.bfgs(self_scaled=False)),
    "trust-exact": from_scipy("trust-exact", gtol=1e-12),
    "scipy-bfgs": from_scipy("BFGS", gtol=1e-12),
    "l-bfgs-b": from_scipy("L-BFGS-B", ftol=0, gtol=1e-12, maxfun=10**6, maxls=50),
    "optax-lbfgs": optax_lbfgs,
    "optimistix": optimistix_bfgs,
}
