"""The one loop behind `minimize` and `least_squares`.

The method runs until it stalls. A stall proves nothing, so Newton steps on the true Hessian then
go on until `check_convergence` finds that only rounding is left. With a penalty, they run on its
envelope.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradtx.arrays.dtypes import cast
from gradtx.arrays.numerics import norm
from gradtx.core.leaves import Layout
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.proximal.penalty import Penalty, uniform
from gradtx.second_order.models import dense_hessian, matrix_free
from gradtx.second_order.objective import Objective, Point, Problem
from gradtx.second_order.search import has_search, mark_failed, recall_or_evaluate, recorded
from gradtx.second_order.trust_region import trust_step
from gradtx.settings import Tree
from gradtx.solvers.convergence import (
    check_convergence,
    gradient_ratio,
    has_diverged,
    runaway_status,
)
from gradtx.solvers.result import (
    CONVERGED,
    NOT_FINITE,
    OUT_OF_STEPS,
    RUNNING,
    SEARCH_FAILED,
    UNBOUNDED,
)

DENSE_LIMIT = 500
_CONDITION = 1e7  # How much more decrease a gradient may hide along one direction than another.


class Plan(NamedTuple):
    method: Any
    max_steps: int
    method_steps: int  # Newton steps take over after this many, stall or no stall.
    automatic: bool  # The driver chose the method, so it may hand over early and start again.
    squares: bool  # The method is Gauss-Newton.
    penalty: Penalty | None
    history: bool | str
    report: Callable | None  # Called on the host with the step and the loss.


class Run(NamedTuple):
    best: Point
    magnitude: Vector  # The largest magnitude that each entry has had, up to 1.
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    values: jax.Array | None
    path: Vector | None
    envelope_sizes: Vector | None = None


def solve(objective: Objective, plan: Plan, status: jax.Array) -> Run:
    """Minimize from the objective's own point. `status` is RUNNING unless the input is bad."""
    x = objective.space.point
    first = objective.at(
        objective.project(plan.penalty.shrink(x, uniform(0.0, x)) if plan.penalty else x)
    )
    start = _penalized(plan, first)

    def blank(x: jax.Array) -> jax.Array:
        return jnp.full((plan.max_steps + 1, *x.shape), jnp.nan, x.dtype).at[0].set(x)

    run = Run(
        best=start,
        magnitude=v.each(lambda x: jnp.minimum(abs(x), 1), start.x),
        steps=jnp.int32(0),
        evaluations=jnp.int32(1),
        status=jnp.int32(jnp.where((status == RUNNING) & ~start.finite, NOT_FINITE, status)),
        values=blank(start.value) if plan.history else None,
        path=[blank(x) for x in start.x] if plan.history == "params" else None,
    )
    run = _follow_method(objective, plan, first, run)
    run = (_finish_on_envelope if plan.penalty else _finish)(objective, plan, start, run)
    runaway = has_diverged(objective, start, run.best) & (run.best.value < 0)
    unfinished = jnp.where(runaway, UNBOUNDED, OUT_OF_STEPS)
    return run._replace(status=jnp.where(run.status == RUNNING, unfinished, run.status))


def _penalized(plan: Plan, point: Point) -> Point:
    return (
        point._replace(value=point.value + plan.penalty.value(point.x)) if plan.penalty else point
    )


def _record(plan: Plan, run: Run, point: Point, evaluations: Any, show_best: bool) -> Run:
    """Count a step to `point`, and end the run if that point is not finite or has run away."""
    improved, steps = point.finite & (point.value <= run.best.value), run.steps + 1
    largest = jnp.finfo(point.value.dtype)
    ran_away = (point.value < -largest.max * largest.eps) | improved & (
        v.peak(point.x) > largest.max**0.5
    )
    status = jnp.where(
        ran_away, runaway_status(point), jnp.where(point.finite, run.status, NOT_FINITE)
    )
    best = v.select(improved, point, run.best)
    shown = best if show_best else point
    if plan.report:
        jax.debug.callback(plan.report, steps, shown.value)
    return Run(
        best,
        v.each(lambda old, x: jnp.fmax(old, jnp.minimum(abs(x), 1)), run.magnitude, point.x),
        steps,
        run.evaluations + jnp.int32(evaluations),
        status,
        None if run.values is None else run.values.at[steps].set(shown.value),
        run.path and [rows.at[steps].set(x) for rows, x in zip(run.path, shown.x, strict=True)],
    )


def _follow_method(objective: Objective, plan: Plan, start: Point, run: Run) -> Run:
    space = objective.space
    state = plan.method.init(space.tree(run.best.x))
    # A search that fails resets its method and deserves one more try. Other methods may just be
    # turning round.
    patience, slack = 2 if has_search(state) else 10, 1.0
    if v.size(run.best.x) <= DENSE_LIMIT and (plan.automatic or plan.penalty):
        # Dense Newton steps gain the last digits sooner.
        patience = 3 if plan.penalty else 1
        slack = objective.eps ** (-0.5 if plan.penalty or plan.squares else -0.25)

    def loss(params: Tree) -> jax.Array:
        return objective.loss(objective.project(space.vector(params, "the parameters")))

    # Optax's line searches refuse a keyword argument that they do not know.
    problem = Problem(objective.args, objective.bounds, not plan.penalty)
    loss.problem = problem  # type: ignore[attr-defined]

    def step(carry: tuple) -> tuple:
        run, old, state, idle = carry
        if has_search(state):
            # Under `vmap`, finished runs go on executing. Their searches must not hold up the rest.
            state = mark_failed(state, ~moving(carry))
        updates, state = plan.method.update(
            space.tree(objective.projected_gradient(old)),
            state,
            space.tree(old.x),
            value=old.value,
            grad=space.tree(old.gradient),
            value_fn=loss,
        )
        change = space.vector(updates, "the method's update")
        x = objective.project(v.add_scaled(old.x, 1, change))
        record = recorded(state, Layout(space.tree(x)))
        if record and plan.automatic:  # Nothing comes after the search.
            new = Point(record["point"], record["value"], record["gradient"])
            evaluations = record["evaluations"]
        elif record:
            # Adding the search's own step back can miss its point, or a bound, by an ulp.
            x = v.select(v.equal(change, v.difference(record["point"], old.x)), record["point"], x)
            new, known = recall_or_evaluate(objective, x, record)
            evaluations = record["evaluations"] + ~known
        else:
            new, evaluations = objective.at(x), 1 + optax.tree.get(state, "num_linesearch_steps", 0)
        still = v.everywhere(lambda d, r: abs(d) <= objective.eps * r, change, run.magnitude)
        before, after = _penalized(plan, old), _penalized(plan, new)
        still |= abs(after.value - before.value) <= slack * objective.resolution(before.value)
        run = _record(plan, run, after, evaluations, False)
        return run, new, state, jnp.where(still, idle + 1, 0)

    def moving(carry: tuple) -> jax.Array:
        run, _, _, idle = carry
        return (run.status == RUNNING) & (run.steps < plan.method_steps) & (idle < patience)

    state = jax.tree.map(lambda x: cast(x, x.dtype), state)
    return jax.lax.while_loop(moving, step, (run, start, state, jnp.int32(0)))[0]


def _finish_on_envelope(objective: Objective, plan: Plan, start: Point, run: Run) -> Run:
    """Finish on a smooth loss with the same minima. One proximal step then restores the zeros."""
    penalty, space = plan.penalty, objective.space
    assert penalty
    sizes = penalty.safe_sizes(objective, run.best)
    envelope = lambda leaves: penalty.envelope(objective.loss, sizes, space.split(leaves))
    smooth = Objective(space, envelope, Problem(objective.args, objective.bounds))
    smooth.eps = objective.eps
    end = _finish(smooth, plan, start, run._replace(best=smooth.at(run.best.x)))

    x = penalty.descend(end.best.x, objective.at(end.best.x).gradient, sizes)
    last = _penalized(plan, objective.at(x))
    # If the loss has grown too sharp for `sizes`, the envelope lies below it and proves nothing.
    margin = objective.eps**0.5 * (abs(last.value) + abs(start.value - last.value))
    sound = last.finite & (last.value <= end.best.value + margin + objective.resolution(margin))
    return end._replace(
        best=v.select(sound & (end.steps > run.steps), last, run.best),
        evaluations=end.evaluations + 3,
        status=jnp.where(~sound & (end.status == CONVERGED), SEARCH_FAILED, end.status),
        envelope_sizes=sizes,
    )


FIRST, RESTARTED, LAST = range(3)


class _Newton(NamedTuple):
    run: Run
    point: Point
    radius: jax.Array
    least_remaining: jax.Array
    idle: jax.Array
    attempt: jax.Array


def _finish(objective: Objective, plan: Plan, start: Point, run: Run) -> Run:
    """Take Newton steps until there is a check.

    A first attempt that ends on a plateau, or not at all, may have been led astray by the method.
    If the plan allows, Newton's method then gets one run of its own from the start, and the lower
    of the two ends is finished.
    """
    eps, infinity = objective.eps, jnp.full_like(start.value, jnp.inf)
    limits = jnp.stack([run.steps + max(200, plan.max_steps // 6), plan.max_steps - 10, 2**31 - 1])

    def afresh(run: Run, point: Point, attempt: Any) -> _Newton:
        return _Newton(run, point, infinity, infinity, jnp.int32(0), jnp.int32(attempt))

    def step(old: _Newton) -> _Newton:
        here, resolution = old.point, objective.resolution(old.point.value)
        if v.size(here.x) <= DENSE_LIMIT:
            curvature = dense_hessian(here, objective.hessian_matrix(here.x))
        else:
            curvature = matrix_free(here, objective.hessian(here.x), 1e-4)
        outcome, model = trust_step(objective, here, curvature, old.radius, ~unsettled(old))
        point, remaining = outcome.point, outcome.remaining
        run = _record(plan, old.run, point, outcome.evaluations, True)

        # A loss that tends to 0 at 0 shrinks until it underflows. Rounding of the sizes that the
        # run has seen, in both the loss and the parameters, sets a nearer end.
        extent = v.each(lambda d, r: v.nonzero(d * r, jnp.inf), curvature.scale, run.magnitude)
        floor = eps**2 * jnp.minimum(start.value - point.value, v.least(extent) ** 2)
        progress = (here.value - point.value > resolution) | (
            remaining < 0.75 * old.least_remaining
        )
        progress |= jnp.isfinite(outcome.radius) & (outcome.radius > old.radius)
        idle = jnp.where(progress, 0, old.idle + 1)
        ended = (remaining <= jnp.maximum(resolution / 100, floor)) & ~outcome.curves_down
        ended |= (idle >= 3) | jnp.isinf(old.radius) & jnp.isinf(outcome.radius)
        # A tiny step leaves the Hessian as it was, so what remains has shrunk with the gradient.
        size = norm(v.each(jnp.multiply, curvature.scale, here.x)) ** 2
        shrunk = remaining * _CONDITION * gradient_ratio(objective, curvature, here, point) ** 2
        left = jnp.where(remaining <= eps**0.6 * size, jnp.fmin(shrunk, remaining), remaining)
        # The loss's noise may already hide that much, which is worth a look.
        close = left <= jnp.minimum(eps * size, eps**0.5 * abs(here.value))
        wanted = (ended | close) & unsettled(old) & (run.status == RUNNING)

        outcome = outcome._replace(remaining=left)
        check = check_convergence(
            objective, start, curvature, model, outcome, run.magnitude, floor, wanted
        )
        run = run._replace(evaluations=run.evaluations + check.evaluations)
        ended = wanted & (ended | (check.status != SEARCH_FAILED))
        settled = ended & (check.status != RUNNING)
        ahead = check.point.value <= run.best.value + check.noise
        run = run._replace(best=v.select(ended & ahead, check.point, run.best))
        radius = jnp.where(idle > 0, jnp.inf, outcome.radius)
        least = jnp.minimum(old.least_remaining, remaining)
        new = _Newton(run, point, radius, least, idle, old.attempt)
        new = v.select(ended, afresh(run, check.point, old.attempt), new)

        if plan.automatic and v.size(here.x) <= DENSE_LIMIT:
            overdue = run.steps >= limits[old.attempt]
            doubtful = settled & ((check.status != CONVERGED) | check.degenerate) | overdue
            restart = (old.attempt == FIRST) & doubtful & (run.steps < plan.max_steps - 20)
            go_back = (old.attempt == RESTARTED) & (settled & ~ahead | overdue)
            new = v.select(restart, afresh(run, start, RESTARTED), new)
            new = v.select(go_back, afresh(run, run.best, LAST), new)
            settled &= ~restart & ~go_back
        return new._replace(run=run._replace(status=jnp.where(settled, check.status, run.status)))

    def unsettled(newton: _Newton) -> jax.Array:
        return (newton.run.status == RUNNING) & (newton.run.steps < plan.max_steps)

    return jax.lax.while_loop(unsettled, step, afresh(run, run.best, FIRST)).run
