"""A whole run as one program: any transformation until it stalls, and then the descent."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradtx.arrays.dtypes import cast
from gradtx.arrays.loops import while_loop
from gradtx.core.leaves import Layout
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.proximal.penalty import Penalty, uniform
from gradtx.second_order.objective import Objective, Point, Problem
from gradtx.second_order.search import has_search, mark_failed, recall_or_evaluate, recorded
from gradtx.settings import Tree
from gradtx.solvers.attempts import Oracle, finish, prepare
from gradtx.solvers.geometry import DENSE_HESSIAN, Geometry, Products, dense_geometry
from gradtx.solvers.magnification import magnified
from gradtx.solvers.record import Run, begun, not_begun, with_step, with_vectors
from gradtx.solvers.result import CONVERGED, RUNNING, SEARCH_FAILED


class Plan(NamedTuple):
    method: Any  # Or `None`, for trust-region steps from the start.
    max_steps: int
    method_steps: int  # Those steps take over after this many, stall or no stall.
    automatic: bool  # The driver chose the method, so it may hand over early and start again.
    residuals: Callable[[Vector], Vector] | None  # If the loss is half their sum of squares.
    penalty: Penalty | None
    history: bool | str
    report: Callable[[Run], None] | None = None
    magnification: jax.Array | None = None  # Of the residuals in the objective's loss.


def solve(objective: Objective, plan: Plan, status: jax.Array, steps: jax.Array) -> Run:
    """Minimize from the objective's own point. `status` is RUNNING unless the input is bad."""
    start, run = until_stalled(objective, plan, status, steps)
    return (_finish_on_envelope if plan.penalty else _finish)(objective, plan, start, run)


def until_stalled(
    objective: Objective, plan: Plan, status: jax.Array, steps: jax.Array
) -> tuple[Vector, Run]:
    """The feasible start, and the method's part of the run."""
    x = objective.space.point
    x = objective.project(plan.penalty.shrink(x, uniform(0.0, x)) if plan.penalty else x)
    run = not_begun(x, status, steps, plan.max_steps, plan.history)
    run = run._replace(magnification=plan.magnification)
    if plan.method:
        first = objective.at(x)
        run = _follow_method(objective, plan, first, begun(run, _penalized(plan, first)))
    return x, run


def _penalized(plan: Plan, point: Point) -> Point:
    if plan.penalty is None:
        return point
    return point._replace(value=point.value + plan.penalty.value(point.x))


def _follow_method(objective: Objective, plan: Plan, start: Point, run: Run) -> Run:
    space = objective.space
    state = plan.method.init(space.tree(run.best.x))
    # A search that fails resets its method and deserves one more try. Other methods may just be
    # turning round.
    patience, slack = 2 if has_search(state) else 10, 1.0
    if v.size(run.best.x) <= DENSE_HESSIAN and (plan.automatic or plan.penalty):
        # Dense Newton steps gain the last digits sooner.
        patience = 3 if plan.penalty else 1
        slack = objective.eps ** (-0.5 if plan.penalty else -0.25)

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
        still = v.everywhere(
            lambda d, r: abs(d) <= objective.eps * jnp.minimum(r, 1), change, run.extent
        )
        before, after = _penalized(plan, old), _penalized(plan, new)
        still |= abs(after.value - before.value) <= slack * objective.resolution(before.value)
        run = with_step(run, after, evaluations)
        if plan.report:
            plan.report(run)
        return run, new, state, jnp.where(still, idle + 1, 0)

    def moving(carry: tuple) -> jax.Array:
        run, _, _, idle = carry
        return (run.status == RUNNING) & (run.steps < plan.method_steps) & (idle < patience)

    state = jax.tree.map(lambda x: cast(x, x.dtype), state)
    return while_loop(moving, step, (run, start, state, jnp.int32(0)))[0]


def _finish(objective: Objective, plan: Plan, start: Vector, run: Run) -> Run:
    like, bounds, fun = start, objective.bounds, plan.residuals or objective.loss
    count = plan.residuals and v.size(jax.eval_shape(plan.residuals, start))
    if dense := dense_geometry(v.size(start), count, objective.eps):
        join, split = lambda x: [v.ravel(x)], lambda x: v.unravel(x[0], like)
    else:
        join, split = list, list
    start, bounds = join(start), bounds and (join(bounds[0]), join(bounds[1]))
    of_joined = jax.jit(lambda x: fun(split(x)))

    def geometry_for(fun: Callable) -> Geometry:
        return dense or Products(objective.eps, (), fun, bool(count))

    def parts(magnification: jax.Array | None) -> tuple[Oracle, Callable]:
        geometry = geometry_for(output := magnified(of_joined, magnification))
        oracle = Oracle(
            jax.jit(lambda x: geometry.evaluate(output, bounds, x)),
            jax.jit(lambda points: geometry.probe(output, start, points)),
            plan.report,
        )
        # Under `jit`, a loop whose carry changes type does not trace the logic again.
        return oracle, lambda logic: jax.jit(functools.partial(logic, geometry))

    run = with_vectors(run, join)
    solve = prepare(geometry_for(of_joined), run, bounds, start, plan.max_steps, plan.automatic)
    return with_vectors(finish(parts, solve), split)


def _finish_on_envelope(objective: Objective, plan: Plan, start: Vector, run: Run) -> Run:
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
    margin = objective.eps**0.5 * (abs(last.value) + abs(run.first_value - last.value))
    sound = last.finite & (last.value <= end.best.value + margin + objective.resolution(margin))
    return end._replace(
        best=v.select(sound & (end.steps > run.steps), last, run.best),
        evaluations=end.evaluations + 3,
        status=jnp.where(~sound & (end.status == CONVERGED), SEARCH_FAILED, end.status),
        envelope_sizes=sizes,
    )
