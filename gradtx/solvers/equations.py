"""`root` and `fixed_point`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import repeat
from gradtx.arrays.numerics import norm
from gradtx.core.leaves import Layout
from gradtx.core.optimizer import Optimizer
from gradtx.core.rule import Rule
from gradtx.core.transformation import Stage
from gradtx.curvature.operator import jacobian_matrix, jacobian_products
from gradtx.linalg import vectors as v
from gradtx.linalg.systems import dense_inverse, krylov_solve
from gradtx.linalg.vectors import Space, Vector
from gradtx.second_order.anderson import anderson_acceleration
from gradtx.second_order.objective import Domain
from gradtx.settings import Tree
from gradtx.solvers.drivers import composite, descend_from, drive
from gradtx.solvers.geometry import DENSE_JACOBIAN, half_sum_of_squares
from gradtx.solvers.implicit import Change, Inputs, Moves
from gradtx.solvers.newton import Reached, iterate, newton
from gradtx.solvers.problem import Options, checked_outputs, main_output, space_of
from gradtx.solvers.record import Run, not_begun
from gradtx.solvers.result import (
    CONVERGED,
    NO_ROOT,
    NOT_FINITE,
    OUT_OF_STEPS,
    PLATEAU,
    RUNNING,
    Result,
    first_that_holds,
)
from gradtx.solvers.tolerance import changes, sizes_at, tolerances, typical_change
from gradtx.staging.compiling import call_compiled


def root(
    fun: Callable,
    params: Tree,
    *,
    args: tuple = (),
    max_steps: int = 2000,
    bounds: tuple[Tree, Tree] | None = None,
    has_aux: bool = False,
) -> Result:
    """Find parameters at which every entry of `fun(params, *args)` is zero, to within its noise.

    It takes damped Newton steps, which are matrix-free past 1,000 unknowns, and then
    `least_squares` if those fail. A minimum of the residual that is not a root has the status
    "no root". `value` is half the sum of squares. The arguments are as for `minimize`.

    >>> result = gradtx.root(lambda p: [p @ p - 25, p[0] - 3], [1, 1])
    >>> print(result.status, result.params.round(4), gradtx.root(lambda x: x**2 + 1, 1).status)
    converged [3. 4.] no root
    """
    options = Options(True, max_steps, has_aux)
    return drive(_solver, checked_outputs(fun, options), params, args, bounds, None, options)


def fixed_point(
    fun: Callable,
    params: Tree,
    *,
    args: tuple = (),
    method: Stage | None = None,
    max_steps: int = 2000,
    bounds: tuple[Tree, Tree] | None = None,
) -> Result:
    """Find parameters that `fun(params, *args)` returns unchanged.

    The steps `fun(params) - params` go through `method`, by default `anderson_acceleration()`.
    `identity()` gives the plain iteration, and `scale(0.5)` a damped one. If they stall short of
    a fixed point, the run goes on as `root`'s does.

    >>> print(f"{gradtx.fixed_point(jnp.cos, 1).params:.6f}")
    0.739085
    """

    def step(params: Tree, *args: Any) -> list:
        layout, image = Layout(params), fun(params, *args)
        image = jnp.asarray(image) if isinstance(params, jax.Array) else image
        return list(map(jnp.subtract, layout.pick(image, "the function's result"), layout.arrays))

    options, method = Options(True, max_steps), method or anderson_acceleration()
    return drive(_solver, checked_outputs(step, options), params, args, bounds, method, options)


class Attempts(NamedTuple):
    run: Run  # With the best point so far.
    start: Vector
    last: Vector  # Where the last attempt ended.
    weights: jax.Array  # They even out the equations there.
    first_weights: jax.Array
    was_zero: jax.Array  # For each equation, at the start.
    misfit: jax.Array  # Of the best point, with the first weights.
    number: jax.Array
    going: jax.Array


def _view(fun: Callable, params: Tree, bounds: Any) -> tuple[Callable, Space, Domain]:
    space = space_of(params, False)
    fn = jax.jit(main_output(fun, space))
    eps = v.epsilon(*space.point, *jax.eval_shape(fn, space.point))
    return fn, space, Domain(bounds, eps, v.dtype_of(space.point))


def _measured(fn: Callable, domain: Domain, x: Vector, start: Vector) -> tuple[jax.Array, ...]:
    """The equations' values, their changes nearby, and their weights."""
    values, moved = changes(fn, domain, x, sizes_at(x, start))
    units = v.nonzero(typical_change(moved))
    # Sampling noise would spoil a well-scaled system, so only outliers get another weight.
    middle = jnp.exp(jnp.log(units).mean())
    return values, moved, jnp.clip(units / middle, 1 / 10, 10) / units


def _begin(fun: Callable, options: Options, data: tuple) -> Attempts:
    params, bounds, status = data
    fn, space, domain = _view(fun, params, bounds)
    x = domain.project(space.point)
    values, _, weights = _measured(fn, domain, x, x)
    status = jnp.where((status == RUNNING) & ~jnp.isfinite(values).all(), NOT_FINITE, status)
    run = not_begun(x, status, 0, options.max_steps, False)
    run = run._replace(best=run.best._replace(value=half_sum_of_squares([values])))
    misfit = norm([weights * values])
    return Attempts(
        run, x, x, weights, weights, values == 0, misfit, jnp.int32(0), status == RUNNING
    )


def _judge(fun: Callable, options: Options, data: tuple) -> Attempts:
    """Take in the point that an attempt has reached, and its counts."""
    params, bounds, old, (x, steps, evaluations) = data
    fn, _, domain = _view(fun, params, bounds)
    values, moved, weights = _measured(fn, domain, x, old.start)
    limits = tolerances(fn, domain, x, old.start, 8 * domain.eps)
    is_zero = (abs(values) <= limits).all()
    # An equation that stays at zero on one side may only have faded away, as `exp(x)` does.
    has_faded = (moved <= 2 * limits).any(axis=1).all(axis=0) & ~old.was_zero
    is_root, misfit = is_zero & ~has_faded.any(), norm([old.first_weights * values])
    failure = first_that_holds((steps >= options.max_steps, OUT_OF_STEPS), otherwise=NO_ROOT)
    status = first_that_holds((is_root, CONVERGED), (is_zero, PLATEAU), otherwise=failure)
    reached = old.run.best._replace(x=x, value=half_sum_of_squares([values])), status, misfit
    before = old.run.best, jnp.where(old.run.status == PLATEAU, PLATEAU, failure), old.misfit
    best, status, misfit = v.select(is_root | (misfit <= old.misfit), reached, before)
    run = old.run._replace(best=best, status=status, steps=steps, evaluations=evaluations)
    going = ~is_root & (steps < options.max_steps)
    return old._replace(run=run, last=x, weights=weights, misfit=misfit, going=going)


def _quickly(fun: Callable, options: Options, method: Rule | None, data: tuple) -> Reached:
    """By `method` if there is one, and otherwise by Newton's, from the best point so far."""
    params, bounds, run = data
    fn, space, domain = _view(fun, params, bounds)
    limit = (options.max_steps - run.steps + 1) // 2
    if method:
        reached = iterate(fn, Optimizer(method), space, domain, limit)
    else:
        reached = newton(fn, domain, run.best.x, limit)
    return Reached(reached.x, run.steps + reached.steps, run.evaluations + reached.evaluations)


def _run(options: Options, space: Space, inputs: Inputs) -> Run:
    fun = inputs.fun

    def stage(logic: Callable, *rest: Any, fixed: tuple = ()) -> Any:
        data = space.tree(inputs.start), inputs.bounds, *rest
        return call_compiled(logic, fun, options, *fixed, data, hasty=options.hasty)

    def quickly(method: Rule | None, old: Attempts) -> Attempts:
        attempt = lambda: stage(_judge, old, stage(_quickly, old.run, fixed=(method,)))
        return v.when(old.going, attempt, old)

    def by_least_squares(old: Attempts) -> Attempts:
        # From the start, then on with new weights, and last from the start with none.
        goes_on = old.number == 1
        x = v.select(goes_on, old.last, old.start)
        weights = jnp.where(goes_on, old.weights, jnp.where(old.number == 0, old.first_weights, 1))
        weighted = lambda leaves: [weights * v.ravel(fun(leaves)[0])]
        run = descend_from(x, old.run, weighted, space, inputs._replace(method=None), options)
        new = stage(_judge, old, Reached(run.best.x, run.steps, run.evaluations))
        return new._replace(number=old.number + 1, going=new.going & (old.number < 2))

    attempts = stage(_begin, inputs.status)
    if inputs.method:
        attempts = quickly(inputs.method, attempts)
    if len(attempts.weights) == v.size(inputs.start):
        attempts = quickly(None, attempts)
    return repeat(by_least_squares, attempts).run


def _sensitivity(options: Options, space: Space, run: Run, change: Change) -> Moves:
    x = run.best.x
    equations = lambda values, x: v.ravel(main_output(change.given(values).fun, space)(x))
    if len(jax.eval_shape(equations, change.values, x)) != v.size(x):
        raise ValueError("a root has derivatives only with as many equations as unknowns")
    shaped = lambda values, x: v.unravel(equations(values, x), x)
    shift = jax.jvp(lambda values: shaped(values, x), [change.values], [change.tangents])[1]
    fn = functools.partial(shaped, change.values)
    if v.size(x) <= DENSE_JACOBIAN:
        moved = dense_inverse(jacobian_matrix(fn, x)[1], x)(shift)
    else:
        _, push, pull = jacobian_products(fn, x)
        solve = lambda transposed: lambda product, b: krylov_solve(product, transposed, b)
        moved = jax.lax.custom_linear_solve(push, shift, solve(pull), solve(push))
    known = jnp.where(run.status == CONVERGED, 1, jnp.nan)
    return Moves(v.scaled(-known, moved), known * v.dot(shift, v.zeros_like(shift)))


_solver = composite(_run, _sensitivity)
