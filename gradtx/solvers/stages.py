"""A small solve outside any trace, driven from Python so that a new loss compiles only itself."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradtx.arrays.dtypes import is_narrow
from gradtx.core.leaves import Layout
from gradtx.core.rule import Rule
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.settings import Leaves
from gradtx.solvers.attempts import Oracle, finish, prepare
from gradtx.solvers.geometry import FEW_PARAMETERS, Geometry, dense_geometry
from gradtx.solvers.magnification import magnification
from gradtx.solvers.precision import Call
from gradtx.solvers.problem import (
    Options,
    Start,
    can_join,
    main_output,
    result_of,
    space_of,
    spread,
)
from gradtx.solvers.program import by_method_alone
from gradtx.solvers.record import not_begun
from gradtx.solvers.result import Result
from gradtx.staging.compiling import HASTY, all_concrete, call_compiled, compiled, partition

_magnification = jax.jit(lambda residuals: magnification([residuals]), compiler_options=HASTY)


def geometry_of(call: Call, squares: bool) -> Geometry | None:
    layout, main = Layout(call.params), call.shapes[0]
    eps = v.epsilon(*layout.types, *jax.tree.leaves(main))
    return dense_geometry(layout.real_size, v.size(main) if squares else None, eps)


def in_stages(
    call: Call, method: Rule | None, args: tuple, options: Options, start: Start
) -> Result | None:
    """The result, unless the problem needs one program. A method's own steps are always one."""
    geometry, layout = geometry_of(call, options.squares), Layout(start.params)
    if not (geometry and call.can_stage((start, partition(method)[1])) and can_join(start.params)):
        return None

    stalled = None
    if not options.begins_with_newton(method, layout.real_size):
        stalled = call_compiled(by_method_alone, call.traced, method, args, options, start)
        if not all_concrete(stalled):  # The method closes over a traced setting.
            return None
    like, solve = call_compiled(_start, geometry, options, method is None, (start, stalled))
    oracle = oracle_of(call, geometry, like, solve.bounds)
    if options.squares:
        factor = _magnification(oracle.evaluate(solve.x)[1][1])
        solve = solve._replace(run=solve.run._replace(magnification=factor))

    def parts(factor: jax.Array | None) -> tuple[Oracle, Callable]:
        is_plain = factor is None or np.asarray(factor) == 1
        chosen = oracle if is_plain else oracle_of(call, geometry, like, solve.bounds, factor)
        return chosen, functools.partial(_stage, geometry)

    run = finish(parts, solve)
    fun = call.traced if options.has_aux or any(map(is_narrow, layout.trainable)) else None
    return call_compiled(result_of, fun, None, options, True, (start.params, run))


def oracle_of(
    call: Call, geometry: Geometry, like: Leaves, bounds: Any, factor: Any = None
) -> Oracle:
    """On one joined array. `like` has the types of the trainable leaves."""
    fun = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, call.traced)
    is_light = call.is_light(v.size(like) ** 2) and call.can_stage(bounds)
    evaluate = compiled(_evaluate, geometry, fun, factor, example=(like, bounds), hasty=is_light)

    def probe(points: jax.Array) -> tuple:
        if not is_light or v.size(like) > FEW_PARAMETERS:
            return call_compiled(_probe, geometry, fun, factor, (like, points), hasty=is_light)
        found = [evaluate((like, bounds, [row]))[0] for row in np.asarray(points)]
        values, gradients = zip(*((np.asarray(p.value), p.gradient[0]) for p in found), strict=True)
        return np.array(values), np.array(gradients)

    return Oracle(lambda x: evaluate((like, bounds, x)), probe)


def _start(geometry: Geometry, options: Options, retries: bool, data: tuple) -> tuple:
    start, stalled = data
    space = space_of(start.params, True)
    bounds, status = spread(space, start.bounds)
    x = geometry.domain(bounds, space.point).project(space.point)
    run = stalled or not_begun(x, status, start.steps, options.max_steps, options.history)
    return space.join(x), prepare(geometry, run, bounds, x, options.max_steps, retries)


@functools.lru_cache(512)
def _stage(geometry: Geometry, logic: Callable) -> Callable:
    options = HASTY if geometry.shape[1] <= FEW_PARAMETERS else None
    return jax.jit(functools.partial(logic, geometry), compiler_options=options)


def _evaluate(
    geometry: Geometry, fun: Callable, factor: Any, data: tuple[Leaves, Any, Vector]
) -> tuple:
    like, bounds, x = data
    return geometry.evaluate(main_output(fun, space_of(like, True), factor), bounds, x)


def _probe(geometry: Geometry, fun: Callable, factor: Any, data: tuple[Leaves, jax.Array]) -> tuple:
    space = space_of(data[0], True)
    return geometry.probe(main_output(fun, space, factor), space.point, data[1])
