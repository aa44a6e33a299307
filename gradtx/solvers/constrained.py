"""Minimizes under constraints by the augmented Lagrangian: a solve, new multipliers, and again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import repeat
from gradtx.constraints.kinds import Values
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Space, Vector
from gradtx.second_order.objective import Domain, Point
from gradtx.settings import Leaves, Tree
from gradtx.solvers.drivers import composite, descend_from
from gradtx.solvers.geometry import DENSE_HESSIAN
from gradtx.solvers.implicit import Change, Inputs, Moves, of_stationary_point
from gradtx.solvers.problem import Options, main_output, space_of
from gradtx.solvers.record import Run, not_begun
from gradtx.solvers.result import (
    CONVERGED,
    INFEASIBLE,
    NOT_FINITE,
    OUT_OF_STEPS,
    PLATEAU,
    RUNNING,
    UNBOUNDED,
    first_that_holds,
)
from gradtx.solvers.tolerance import changes, tolerances, typical_change
from gradtx.staging.compiling import call_compiled
from gradtx.staging.jaxprs import depends_on_input

_SHRINK = 0.03  # A constraint whose violation shrinks less in a round gets a higher penalty.
_MOST_STALLS, _MOST_ROUNDS = 6, 60


class Rounds(NamedTuple):
    run: Run
    start: Vector
    penalties: jax.Array
    units: jax.Array  # Of each constraint.
    violations: jax.Array  # After the last round, in those units.
    is_set_aside: jax.Array  # For a last round, the inequalities that bear no load.
    stalls: jax.Array  # Rounds in a row that brought it no nearer to feasible.
    number: jax.Array
    going: jax.Array


def _view(fun: Callable, params: Tree, bounds: Any) -> tuple[Callable, Domain, Vector, jax.Array]:
    """The loss and then the constraints as one array, their domain, the point, and their kinds."""
    space = space_of(params, False)
    loss, constraints = fun(space.layout.arrays)[0]
    eps = v.epsilon(*space.point, loss, constraints.entries)
    domain = Domain(bounds, eps, v.dtype_of(space.point))

    def joined(x: Vector) -> Vector:
        loss, constraints = fun(space.join(x))[0]
        return [v.ravel([loss, constraints.entries]).astype(domain.dtype)]

    return joined, domain, domain.project(space.point), constraints.is_equality


def _begin(fun: Callable, options: Options, data: tuple) -> Rounds:
    params, bounds, status = data
    fn, domain, x, is_equality = _view(fun, params, bounds)
    values, moved = changes(fn, domain, x, v.each(lambda a: v.nonzero(abs(a)), x))
    violations = abs(Values(values[1:], is_equality).violations())
    change = v.nonzero(typical_change(moved))
    # The first round then leaves about the violation that a tenth of the parameters' size makes.
    units = jnp.maximum(change[1:], violations / 10)
    status = jnp.where((status == RUNNING) & ~jnp.isfinite(values).all(), NOT_FINITE, status)
    run = not_begun(x, status, 0, options.max_steps, options.history)
    run = run._replace(best=run.best._replace(value=values[0]), multipliers=jnp.zeros_like(units))
    penalties, zero = change[0] / change[1:] / units, jnp.int32(0)
    none = jnp.zeros_like(is_equality)
    return Rounds(run, x, penalties, units, units + jnp.inf, none, zero, zero, status == RUNNING)


def _conclude(fun: Callable, options: Options, data: tuple) -> Rounds:
    params, bounds, old, run = data
    fn, domain, x, is_equality = _view(fun, params, bounds)
    [values] = fn(x)
    constraints = Values(values[1:], is_equality)
    violations = abs(constraints.violations(run.multipliers, old.penalties))
    limits = tolerances(fn, domain, x, old.start, domain.eps**0.75)[1:]
    holds = violations <= limits
    multipliers = constraints.next_multipliers(run.multipliers, old.penalties)
    violations = jnp.where(holds, 0, violations / old.units)

    # With too low a penalty, the loss can fall faster than the penalty rises.
    retreats = ((run.status == UNBOUNDED) | (run.status == NOT_FINITE)) & ~holds.all()
    is_stalled = ~(violations.max() < 0.9 * old.violations.max())
    stalls, count = jnp.where(is_stalled & ~retreats, old.stalls + 1, 0), old.number + 1
    is_slow = violations > _SHRINK * old.violations
    growth = jnp.where(retreats, 100, jnp.where(is_slow, jnp.where(is_stalled, 100, 10), 1))
    # A level loss that meets a penalty's wall looks like a plateau. Without that wall it may not.
    is_idle = ~is_equality & (multipliers <= 100 * old.penalties * limits)
    was_last = old.is_set_aside.any()
    sets_aside = is_idle & holds.all() & (run.status == PLATEAU) & ~was_last
    retreats |= was_last & ~holds.all()
    is_constant = not depends_on_input(lambda x: fun(space_of(params, False).join(x))[0][0], x)[0]
    status = first_that_holds(
        (holds.all() & is_constant, CONVERGED),
        (sets_aside.any(), RUNNING),
        (holds.all(), run.status),
        (was_last, PLATEAU),
        (stalls >= _MOST_STALLS, INFEASIBLE),
        ((run.steps >= options.max_steps) | (count >= _MOST_ROUNDS), OUT_OF_STEPS),
        otherwise=RUNNING,
    )
    reached = run.best._replace(value=values[0]), jnp.where(sets_aside, 0, multipliers), violations
    before = old.run.best, run.multipliers, old.violations
    best, multipliers, violations = v.select(retreats, before, reached)
    return old._replace(
        run=run._replace(best=best, multipliers=multipliers, status=status),
        penalties=old.penalties * growth,
        violations=violations,
        is_set_aside=sets_aside,
        stalls=stalls,
        number=count,
        going=status == RUNNING,
    )


def _run(options: Options, space: Space, inputs: Inputs) -> Run:
    # Each round starts near its minimum, where quasi-Newton steps would learn the curvature anew.
    fun, options = inputs.fun, options._replace(newton_up_to=DENSE_HESSIAN)

    def stage(logic: Callable, x: Vector, *rest: Any) -> Rounds:
        data = space.tree(x), inputs.bounds, *rest
        return call_compiled(logic, fun, options, data, hasty=options.hasty)

    def next_round(old: Rounds) -> Rounds:
        def lagrangian(leaves: Leaves) -> jax.Array:
            loss, constraints = fun(leaves)[0]
            constraints = constraints._replace(
                entries=jnp.where(old.is_set_aside, 1, constraints.entries)
            )
            return loss + constraints.augmentation(old.run.multipliers, old.penalties)

        run = descend_from(old.run.best.x, old.run, lagrangian, space, inputs, options)
        return stage(_conclude, run.best.x, old, run)

    return repeat(next_round, stage(_begin, inputs.start, inputs.status)).run


def _sensitivity(options: Options, space: Space, run: Run, change: Change) -> Moves:
    """The solution and its multipliers are a stationary point of the plain Lagrangian."""
    is_equality = change.inputs.fun(space.join(run.best.x))[0][1].is_equality
    infinite = jnp.full_like(run.multipliers, jnp.inf)

    def lagrangian(inputs: Inputs, both: Vector) -> jax.Array:
        def at(leaves: Leaves) -> tuple[jax.Array, None]:
            loss, constraints = inputs.fun(leaves)[0]
            return loss - (both[-1] * constraints.entries).sum(), None

        return main_output(at, space)(both[:-1])

    def bounds_in(inputs: Inputs) -> tuple[Vector, Vector]:
        everywhere = lambda limit: [jnp.full_like(x, limit) for x in run.best.x]
        lower, upper = inputs.bounds or map(everywhere, (-jnp.inf, jnp.inf))
        return [*lower, jnp.where(is_equality, -infinite, 0)], [*upper, infinite]

    both = [*run.best.x, run.multipliers]
    gradient = jax.grad(lagrangian, 1)(change.inputs, both)
    point = Point(both, run.best.value, gradient)
    moves = of_stationary_point(lagrangian, bounds_in, point, run.status, change, is_minimum=False)
    return Moves(moves.x[:-1], moves.value, moves.x[-1])


within_constraints = composite(_run, _sensitivity)
