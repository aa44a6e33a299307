"""The two ways to run a solve: in stages from Python, or as one program with derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import is_narrow
from gradtx.arrays.label import Label
from gradtx.arrays.placement import device_count
from gradtx.core.leaves import Layout
from gradtx.core.optimizer import Optimizer
from gradtx.core.rule import Rule
from gradtx.core.transformation import rule_of
from gradtx.curvature.operator import Loss
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import JoinedSpace, Space, Vector
from gradtx.progress_bar import Bar
from gradtx.proximal.penalty import Penalty, penalty_of
from gradtx.second_order.objective import Objective, Problem
from gradtx.second_order.quasi_newton import bfgs, lbfgs
from gradtx.settings import Tree
from gradtx.solvers.attempts import Oracle, finish, prepare
from gradtx.solvers.bounds import admits_a_value, as_vectors
from gradtx.solvers.derivatives import with_derivatives
from gradtx.solvers.geometry import (
    DENSE_HESSIAN,
    FEW_PARAMETERS,
    Geometry,
    dense_geometry,
    half_sum_of_squares,
)
from gradtx.solvers.implicit import Inputs, differentiable
from gradtx.solvers.method import Plan, solve
from gradtx.solvers.precision import Call
from gradtx.solvers.record import Run, not_begun
from gradtx.solvers.result import BAD_BOUNDS, CONVERGED, RUNNING, STATUSES, History, Result
from gradtx.staging.compiling import HASTY, all_concrete, call_compiled, compiled
from gradtx.staging.tracing import Traced

_LIGHT = 2**20  # So little work takes less time than compiling well, or a second time.


class Options(NamedTuple):
    squares: bool
    max_steps: int
    has_aux: bool
    history: bool | str
    progress: bool


def _space(params: Tree, joined: bool) -> Space:
    given = Layout(params)
    return (JoinedSpace if joined else Space)(Layout(given.place(given.arrays)))


def _can_join(params: Tree) -> bool:
    x = _space(params, False).point
    return all(a.dtype == x[0].dtype and device_count(a) == 1 for a in x)


def _main_output(fun: Callable, space: Space) -> Callable[[Vector], Any]:
    main = with_derivatives(lambda leaves: fun(leaves)[0])
    return lambda x: main(space.join(x))


def _spread(space: Space, bounds: Any) -> tuple[Any, jax.Array]:
    """The bounds as vectors, and the status that they give."""
    if not bounds:
        return None, jnp.int32(RUNNING)
    bounds = as_vectors(bounds, space)
    return bounds, jnp.int32(jnp.where(v.everywhere(admits_a_value, *bounds), RUNNING, BAD_BOUNDS))


def in_stages(call: Call, options: Options, data: tuple) -> Result | None:
    """The result of a small problem outside any trace, for which only the loss is compiled."""
    layout, main = Layout(data[0]), call.shapes[0]
    types, size = layout.types, layout.real_size
    eps = v.epsilon(*types, *jax.tree.leaves(main))
    geometry = dense_geometry(size, v.size(main) if options.squares else None, eps)
    is_concrete = call.is_concrete and isinstance(call.traced, Traced) and all_concrete(data)
    if not (geometry and is_concrete) or options.progress:
        return None
    if not (_can_join(data[0]) and (options.squares or size <= FEW_PARAMETERS)):
        return None

    params, solve = call_compiled(_start, geometry, options, data)
    fun = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, call.traced)
    oracle = _oracle(geometry, fun, params, solve.bounds, solve.x)
    run = finish(oracle, solve, functools.partial(_stage, geometry))
    needs_fun = options.has_aux or any(map(is_narrow, layout.trainable))
    return call_compiled(_staged_result, fun if needs_fun else None, options, (params, run))


def _oracle(geometry: Geometry, fun: Traced, params: Tree, bounds: Any, x: Vector) -> Oracle:
    is_light = v.size(x) ** 2 * fun.program.work <= _LIGHT
    evaluate = compiled(_evaluate, geometry, fun, example=(params, bounds, x), hasty=is_light)

    def probe(points: jax.Array) -> tuple:
        if not is_light:
            return call_compiled(_probe, geometry, fun, (params, points))
        found = [evaluate((params, bounds, [row]))[0] for row in np.asarray(points)]
        return np.array([p.value for p in found]), np.array([p.gradient[0] for p in found])

    return Oracle(lambda x: evaluate((params, bounds, x)), probe)


def _start(geometry: Geometry, options: Options, data: tuple) -> tuple:
    space = _space(data[0], True)
    bounds, status = _spread(space, data[1])
    x = geometry.domain(bounds, space.point).project(space.point)
    run = not_begun(x, status, options.max_steps, options.history)
    return data[0], prepare(geometry, run, bounds, x, options.max_steps, retries=True)


@functools.lru_cache(512)
def _stage(geometry: Geometry, logic: Callable) -> Callable:
    options = HASTY if geometry.shape[1] <= FEW_PARAMETERS else None
    return jax.jit(functools.partial(logic, geometry), compiler_options=options)


def _evaluate(geometry: Geometry, fun: Callable, data: tuple) -> tuple:
    params, bounds, x = data
    return geometry.evaluate(_main_output(fun, _space(params, True)), bounds, x)


def _probe(geometry: Geometry, fun: Callable, data: tuple) -> tuple:
    space = _space(data[0], True)
    return geometry.probe(_main_output(fun, space), space.point, data[1])


def _staged_result(fun: Any, options: Options, data: tuple) -> Result:
    return _result(fun, None, options, Layout(data[0]), _space(data[0], True), data[1])


def as_one_program(
    fun: Callable, method: Rule | None, args: tuple, options: Options, data: tuple
) -> Result:
    params, bounds = data
    # The default methods know nothing of trees. On one array they compile and run sooner.
    joined = method is None and _can_join(params)
    space = _space(params, joined)
    bounds, status = _spread(space, bounds)
    bar = Bar(options.max_steps) if options.progress else None
    reduce = half_sum_of_squares if options.squares else lambda value: value

    def methods_space(inputs: Inputs) -> Space:
        return Space(Layout(inputs.start if joined else space.tree(inputs.start)))

    def penalty_in(inputs: Inputs) -> Penalty | None:
        return penalty_of(inputs.method, methods_space(inputs), inputs.bounds)

    def run_on(inputs: Inputs) -> Run:
        at, output = methods_space(inputs), jax.jit(_main_output(inputs.fun, space))
        loss = lambda leaves: reduce(output(at.split(leaves)))
        objective = Objective(at, loss, Problem(inputs.args, inputs.bounds))
        plan = _plan(inputs.method, penalty_in(inputs), output, v.size(at.point), options, bar)
        return solve(objective, plan, inputs.status)

    def loss_near(run: Run, inputs: Inputs) -> Loss:
        loss, penalty = lambda x: reduce(_main_output(inputs.fun, space)(x)), penalty_in(inputs)
        sizes = run.envelope_sizes
        return functools.partial(penalty.envelope, loss, sizes) if penalty and sizes else loss

    inputs = Inputs(fun, method, bounds, space.point, args, status)
    penalty = penalty_in(inputs)
    run = differentiable(run_on, loss_near, inputs, bool(bounds and not penalty))
    if bar:
        jax.debug.callback(bar.close, run.steps)
    return _result(fun, penalty, options, Layout(params), space, run)


def _result(
    fun: Any, penalty: Penalty | None, options: Options, given: Layout, space: Space, run: Run
) -> Result:
    solution, value = given.restore(space.join(run.best.x)), run.best.value
    x = space.vector(solution, "the solution")
    if any(map(is_narrow, given.trainable)):
        main = fun(space.join(x))[0]
        value = half_sum_of_squares(main) if options.squares else main
        value += penalty.value(x) if penalty else 0
    history = None
    if run.values is not None:
        history = History(run.values, run.path and jax.vmap(space.tree)(run.path))
    success = run.status == CONVERGED
    return Result(
        given.pick(solution, "the solution"),
        value,
        success,
        Label(run.status, STATUSES),
        run.steps,
        run.evaluations,
        fun(space.join(x))[1] if options.has_aux else None,
        history,
        [(mask != 0) & success for mask in space.join(run.undetermined)],
    )


def _report(bar: Bar, run: Run) -> None:
    jax.debug.callback(bar.report, run.steps, run.best.value)


def _plan(
    chosen: Rule | None,
    penalty: Penalty | None,
    output: Callable,
    size: int,
    options: Options,
    bar: Bar | None,
) -> Plan:
    small, steps, method = size <= DENSE_HESSIAN, options.max_steps, chosen
    if not (chosen or options.squares or size <= FEW_PARAMETERS):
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
        report=functools.partial(_report, bar) if bar else None,
    )
