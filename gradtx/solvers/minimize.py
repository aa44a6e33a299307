"""`minimize` and `least_squares`."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import jax

from gradtx.constraints.kinds import Constraints, as_constraints, outputs_of, values_of
from gradtx.core.transformation import Stage
from gradtx.proximal.stages import Proximal
from gradtx.second_order.lagrangian import Lagrangian
from gradtx.settings import Tree
from gradtx.solvers.constrained import within_constraints
from gradtx.solvers.drivers import descend, drive, rules_in
from gradtx.solvers.problem import Options, checked_outputs
from gradtx.solvers.result import Result


def minimize(
    fun: Callable,
    params: Tree,
    *,
    args: tuple = (),
    method: Stage | None = None,
    max_steps: int = 2000,
    bounds: tuple[Tree, Tree] | None = None,
    constraints: Constraints = (),
    has_aux: bool = False,
    history: bool | Literal["params"] = False,
    progress: bool = False,
) -> Result:
    """Find a local minimum of the deterministic loss `fun(params, *args)`.

    It works under `jit`, `vmap` and `grad`, and has no tolerance: it succeeds where the loss rises
    clear of its own noise in every direction. Float64 NumPy input gets a float64 answer.

    Args:
        fun: returns a scalar, or with `has_aux` a scalar and anything else.
        params: the start: a tree of arrays, a number, or a list of numbers.
        args: more arguments for `fun`.
        method: any gradtx or Optax transformation. By default Newton's method for up to 20
            parameters, `bfgs()` up to 500 and `lbfgs()` beyond. Newton steps finish every run.
            The penalties of its proximal stages count as part of the loss.
        max_steps: the most steps to take.
        bounds: `(lower, upper)`, each a scalar or a tree with some of the keys of `params`.
            `fun` is never called outside them.
        constraints: a list of `equal_zero(fn)` and `non_negative(fn)`. They hold at the solution,
            but not on the way there. The result has their `multipliers`.
        has_aux: whether `fun` has a second output, which the result gives at the solution.
        history: record the loss at every step; with "params", the parameters too.
        progress: show a progress bar.

    >>> rosenbrock = lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
    >>> result = gradtx.minimize(rosenbrock, [-1.2, 1])
    >>> print(result.status, result.params.round(4))
    converged [1. 1.]
    """
    options = Options(False, max_steps, has_aux, history, progress)
    outputs, constraints = checked_outputs(fun, options), as_constraints(constraints)
    rules = rules_in(method)
    if any(isinstance(rule, Lagrangian) for rule in rules):
        raise ValueError("give minimize the constraints themselves, as in constraints=[...]")
    if not constraints:
        return drive(descend, outputs, params, args, bounds, method, options)
    if any(isinstance(rule, Proximal) for rule in rules):
        raise ValueError("a method with proximal stages cannot be combined with constraints")
    shapes: list = []

    def with_constraints(params: Tree, *args: Any) -> tuple:
        (loss, aux), each = outputs(params, *args), outputs_of(constraints, params, *args)
        shapes[:] = jax.tree.map(jax.typeof, each)
        return (loss, values_of(constraints, each)), aux

    result = drive(within_constraints, with_constraints, params, args, bounds, method, options)
    return result._replace(multipliers=_split_like(shapes, result.multipliers))


def _split_like(shapes: Tree, flat: Any) -> Tree:
    ends = itertools.accumulate(x.size for x in jax.tree.leaves(shapes))
    return jax.tree.map(lambda x: flat[(end := next(ends)) - x.size : end].reshape(x.shape), shapes)


def least_squares(
    residuals: Callable,
    params: Tree,
    *,
    args: tuple = (),
    max_steps: int = 2000,
    bounds: tuple[Tree, Tree] | None = None,
    has_aux: bool = False,
    history: bool | Literal["params"] = False,
    progress: bool = False,
) -> Result:
    """Minimize half the sum of squares of `residuals(params, *args)`, an array or a tree of them.

    The method is Levenberg-Marquardt in a scaled trust region. It never forms a Jacobian that is
    past 1,000 both ways, or past 30 million entries. Otherwise as `minimize`.

    >>> t = jnp.linspace(0, 1, 20)
    >>> misfit = lambda p, y: p["size"] * jnp.exp(-p["rate"] * t) - y
    >>> result = gradtx.least_squares(misfit, {"size": 1, "rate": 1}, args=(5e4 * jnp.exp(-3 * t),))
    >>> print(f"{result.params['size']:.0f} {result.params['rate']:.4f}")
    50000 3.0000
    """
    options = Options(True, max_steps, has_aux, history, progress)
    return drive(descend, checked_outputs(residuals, options), params, args, bounds, None, options)
