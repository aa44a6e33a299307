"""A solve as one program, which any transformation of JAX can be applied to."""

import functools
from collections.abc import Callable
from typing import Any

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
from gradtx.solvers.method import Plan, solve, until_stalled
from gradtx.solvers.problem import (
    Options,
    Start,
    can_join,
    main_output,
    result_of,
    space_of,
    spread,
)
from gradtx.solvers.record import Run, with_vectors
from gradtx.solvers.result import Result


class _Setup:
    """The space that a solve works in, and its inputs as vectors of that space."""

    def __init__(
        self, fun: Callable, method: Rule | None, args: tuple, options: Options, start: Start
    ) -> None:
        # The default methods know nothing of trees. On one array they compile and run sooner.
        self.joined = method is None and can_join(start.params)
        self.space, self.options = space_of(start.params, self.joined), options
        bounds, status = spread(self.space, start.bounds)
        self.inputs = Inputs(fun, method, bounds, self.space.point, args, status, start.steps)

    def reduce(self, output: Any) -> jax.Array:
        return half_sum_of_squares(output) if self.options.squares else output

    def methods_space(self, inputs: Inputs) -> Space:
        return Space(Layout(inputs.start if self.joined else self.space.tree(inputs.start)))

    def penalty(self, inputs: Inputs) -> Penalty | None:
        return penalty_of(inputs.method, self.methods_space(inputs), inputs.bounds)

    def posed(self, inputs: Inputs) -> tuple[Objective, Plan]:
        factor = None
        if self.options.squares:
            domain = Domain(inputs.bounds, 0.0, v.dtype_of(inputs.start))
            factor = magnification(inputs.fun(self.space.join(domain.project(inputs.start)))[0])
        at, output = self.methods_space(inputs), jax.jit(main_output(inputs.fun, self.space))
        loss = lambda leaves: self.reduce(magnified(output, factor)(at.split(leaves)))
        objective = Objective(at, loss, Problem(inputs.args, inputs.bounds))
        plan = _plan(inputs.method, self.penalty(inputs), output, v.size(at.point), self.options)
        return objective, plan._replace(magnification=factor)


def by_method_alone(
    fun: Callable, method: Rule | None, args: tuple, options: Options, start: Start
) -> Run:
    """The run until its method stalls, on one joined array."""
    setup = _Setup(fun, method, args, options, start)
    _, run = until_stalled(*setup.posed(setup.inputs), setup.inputs.status, start.steps)
    return with_vectors(run, lambda x: [v.ravel(x)])


def as_one_program(
    fun: Callable, method: Rule | None, args: tuple, options: Options, start: Start
) -> Result:
    setup = _Setup(fun, method, args, options, start)
    bar = Bar(options.max_steps) if options.progress else None

    def run_on(inputs: Inputs) -> Run:
        objective, plan = setup.posed(inputs)
        report = functools.partial(_report, bar) if bar else None
        return solve(objective, plan._replace(report=report), inputs.status, inputs.steps)

    def sensitivity(run: Run, change: Change) -> Moves:
        sizes, factor = jax.lax.stop_gradient((run.envelope_sizes, run.magnification))

        def smooth_loss(inputs: Inputs, x: Vector) -> jax.Array:
            output, penalty = main_output(inputs.fun, setup.space, factor), setup.penalty(inputs)
            loss = lambda x: setup.reduce(output(x))
            return penalty.envelope(loss, sizes, x) if penalty and sizes else loss(x)

        # A penalty's envelope has the bounds in it.
        bounds_in = lambda inputs: None if penalty else inputs.bounds
        return of_stationary_point(smooth_loss, bounds_in, run.best, run.status, change)

    penalty = setup.penalty(setup.inputs)
    run = differentiable(run_on, sensitivity, setup.inputs)
    if bar:
        jax.debug.callback(bar.close, run.steps)
    return result_of(fun, penalty, options, setup.joined, (start.params, run))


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
    if not (chosen or options.begins_with_newton(chosen, size)):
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
