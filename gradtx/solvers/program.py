"""A solve as one program, which any transformation of JAX can be applied to."""

import functools
from collections.abc import Callable

import jax

from gradtx.core.leaves import Layout
from gradtx.core.optimizer import Optimizer
from gradtx.core.rule import Rule
from gradtx.core.transformation import rule_of
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Space, Vector
from gradtx.progress_bar import Bar
from gradtx.proximal.penalty import Penalty, penalty_of
from gradtx.second_order.objective import Domain, Objective, Problem
from gradtx.second_order.quasi_newton import bfgs, lbfgs
from gradtx.solvers.geometry import DENSE_HESSIAN, half_sum_of_squares
from gradtx.solvers.implicit import Change, Inputs, Moves, differentiable, of_stationary_point
from gradtx.solvers.magnification import magnification, magnified
from gradtx.solvers.method import Plan, solve
from gradtx.solvers.problem import (
    Options,
    Start,
    can_join,
    main_output,
    result_of,
    space_of,
    spread,
)
from gradtx.solvers.record import Run
from gradtx.solvers.result import Result


def as_one_program(
    fun: Callable, method: Rule | None, args: tuple, options: Options, start: Start
) -> Result:
    # The default methods know nothing of trees. On one array they compile and run sooner.
    joined = method is None and can_join(start.params)
    space = space_of(start.params, joined)
    bounds, status = spread(space, start.bounds)
    bar = Bar(options.max_steps) if options.progress else None
    reduce = half_sum_of_squares if options.squares else lambda value: value

    def methods_space(inputs: Inputs) -> Space:
        return Space(Layout(inputs.start if joined else space.tree(inputs.start)))

    def penalty_in(inputs: Inputs) -> Penalty | None:
        return penalty_of(inputs.method, methods_space(inputs), inputs.bounds)

    def run_on(inputs: Inputs) -> Run:
        factor = None
        if options.squares:
            domain = Domain(inputs.bounds, 0.0, v.dtype_of(inputs.start))
            factor = magnification(inputs.fun(space.join(domain.project(inputs.start)))[0])
        at, output = methods_space(inputs), jax.jit(main_output(inputs.fun, space))
        loss = lambda leaves: reduce(magnified(output, factor)(at.split(leaves)))
        objective = Objective(at, loss, Problem(inputs.args, inputs.bounds))
        plan = _plan(inputs.method, penalty_in(inputs), output, v.size(at.point), options)
        report = functools.partial(_report, bar) if bar else None
        plan = plan._replace(report=report, magnification=factor)
        return solve(objective, plan, inputs.status, inputs.steps)

    def sensitivity(run: Run, change: Change) -> Moves:
        sizes, factor = jax.lax.stop_gradient((run.envelope_sizes, run.magnification))

        def smooth_loss(inputs: Inputs, x: Vector) -> jax.Array:
            output, penalty = main_output(inputs.fun, space, factor), penalty_in(inputs)
            loss = lambda x: reduce(output(x))
            return penalty.envelope(loss, sizes, x) if penalty and sizes else loss(x)

        # A penalty's envelope has the bounds in it.
        bounds_in = lambda inputs: None if penalty else inputs.bounds
        return of_stationary_point(smooth_loss, bounds_in, run.best, run.status, change)

    inputs = Inputs(fun, method, bounds, space.point, args, status, start.steps)
    penalty = penalty_in(inputs)
    run = differentiable(run_on, sensitivity, inputs)
    if bar:
        jax.debug.callback(bar.close, run.steps)
    return result_of(fun, penalty, options, joined, (start.params, run))


def _report(bar: Bar, run: Run) -> None:
    jax.debug.callback(bar.report, run.steps, run.true_loss(run.best.value))


def _plan(
    chosen: Rule | None,
    penalty: Penalty | None,
    output: Callable,
    size: int,
    options: Options,
) -> Plan:
    small, steps, method = size <= DENSE_HESSIAN, options.max_steps, chosen
    if not (chosen or options.squares or size <= options.newton_up_to):
        method = rule_of(bfgs() if small else lbfgs())
    if penalty or not chosen:
        # A short run is all the method's. A long one leaves room for Newton's method to take over.
        steps = min(steps, max(steps // (3 if small else 2), 200))
    return Plan(
        method=method and Optimizer(method),
        max_steps=options.max_steps,
        method_steps=steps,
        automatic=not chosen,
        residuals=output if options.squares else None,
        penalty=penalty,
        history=options.history,
    )
