"""Chooses how a solve runs, for the user or for a solver that is made of several solves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.constraints.bounds import as_bounds
from gradtx.core.algebra import chain
from gradtx.core.leaves import Layout
from gradtx.core.rule import Rule
from gradtx.core.transformation import Stage, for_compiling, rule_of
from gradtx.linalg.vectors import Space, Vector
from gradtx.proximal.stages import Proximal
from gradtx.settings import Interval, Tree
from gradtx.solvers.implicit import Inputs, differentiable
from gradtx.solvers.precision import Call, in_its_precision, traced_call
from gradtx.solvers.problem import Options, Start, result_of, space_of, spread
from gradtx.solvers.program import as_one_program
from gradtx.solvers.record import Run
from gradtx.solvers.result import Result
from gradtx.solvers.stages import in_stages
from gradtx.staging.compiling import call_compiled, partition

type Solver = Callable[[Call, Rule | None, Options, Start], Result]

_STEPS = Interval(0, 2**31 - 1, integer=True)


def rules_in(method: Stage | None) -> list[Rule]:
    if isinstance(method, str):
        raise TypeError(f"method must be a transformation such as gradtx.lbfgs(), not {method!r}")
    return [] if method is None else list(rule_of(method).walk())


def drive(
    solver: Solver,
    outputs: Callable,
    params: Tree,
    args: Any,
    bounds: Any,
    method: Stage | None,
    options: Options,
) -> Result:
    """Check the input, and run `solver` on `outputs(params, *args)`, a pair that ends in `aux`."""
    if any(rule.freezes for rule in rules_in(method)):
        raise ValueError(
            "a solver's last steps move every parameter, frozen or not: let the loss close over "
            "those that must stay, or give them equal bounds"
        )
    if options.history not in (False, True, "params"):
        raise ValueError(f'history must be False, True or "params", not {options.history!r}')
    options = options._replace(max_steps=_STEPS.check("max_steps", options.max_steps))

    def run(call: Call) -> Result:
        layout = Layout(call.params)
        start = Start(layout.place(layout.trainable), as_bounds(bounds, call.params), np.int32(0))
        rule = None if method is None else for_compiling(chain(method), start.params).rule
        result = solver(call, rule, options, start)
        if result.history and not isinstance(result.steps, jax.core.Tracer):
            length = int(result.steps) + 1
            result = result._replace(history=jax.tree.map(lambda x: x[:length], result.history))
        return result._replace(
            params=layout.place(result.params, layout.leaves),
            undetermined=result.undetermined and layout.place(result.undetermined),
        )

    return in_its_precision(outputs, params, args, run)


def descend(call: Call, method: Rule | None, options: Options, start: Start) -> Result:
    """The solver of `minimize` and `least_squares`."""
    task = method, _args(call, method), options, start
    has_penalty = method and any(isinstance(rule, Proximal) for rule in method.walk())
    if not (has_penalty or options.progress) and (result := in_stages(call, *task)):
        return result
    return call_compiled(as_one_program, call.traced, *task)


def _args(call: Call, method: Rule | None) -> tuple:
    # Only a function of the user's, such as `newton_cg`'s curvature, can want `args` again.
    return () if method is None or partition(method)[0].is_closed else call.args


def composite(run_on: Callable, sensitivity: Callable) -> Solver:
    """A solver that is made of several solves. Outside any trace, Python goes from one to the next.

    Both functions take the options and the parameters' space, and then as in `differentiable`.
    """

    def solver(call: Call, method: Rule | None, options: Options, start: Start) -> Result:
        is_light = call.is_light(Layout(start.params).real_size ** 2)
        options = options._replace(hasty=is_light and call.can_stage(start))
        arguments = run_on, sensitivity, call.traced, method, _args(call, method), options, start
        if call.can_stage(start):
            return _composite(*arguments)
        return call_compiled(_composite, *arguments)

    return solver


def _composite(
    run_on: Callable,
    sensitivity: Callable,
    fun: Callable,
    method: Rule | None,
    args: tuple,
    options: Options,
    start: Start,
) -> Result:
    space = space_of(start.params, False)
    bounds, status = spread(space, start.bounds)
    run = differentiable(
        functools.partial(run_on, options, space),
        functools.partial(sensitivity, options, space),
        Inputs(fun, method, bounds, space.point, args, status, start.steps),
    )
    return call_compiled(
        result_of, fun, None, options, False, (start.params, run), hasty=options.hasty
    )


def descend_from(
    x: Vector, run: Run, fun: Callable, space: Space, inputs: Inputs, options: Options
) -> Run:
    """`run` after one more solve, from `x`, of a function of the trainable leaves.

    Its best point has no gradient.
    """
    params = space.tree(x)
    call = traced_call(lambda params: (fun(Layout(params).trainable), None), params, ())
    start = Start(params, inputs.bounds and tuple(map(space.join, inputs.bounds)), run.steps)
    inner = options._replace(has_aux=False, hasty=False)
    result = descend(call._replace(args=inputs.args), inputs.method, inner, start)
    return call_compiled(_continued, (params, run, result), hasty=options.hasty)


def _continued(data: tuple[Tree, Run, Result]) -> Run:
    space, run, result = space_of(data[0], False), data[1], data[2]

    def joined(old: jax.Array, new: jax.Array) -> jax.Array:
        is_new = (jnp.arange(len(old)) > run.steps) | (run.evaluations == 0)
        return jnp.where(is_new.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    values = path = None
    if result.history:
        values, path = result.history
        path = path if path is None else jax.vmap(lambda p: space.vector(p, "the path"))(path)
        values, path = jax.tree.map(joined, (run.values, run.path), (values, path))
    return run._replace(
        best=run.best._replace(x=space.split(result.params), value=result.value),
        undetermined=space.split(result.undetermined),
        steps=result.steps,
        evaluations=run.evaluations + result.evaluations,
        status=result.status.code,
        values=values,
        path=path,
    )
