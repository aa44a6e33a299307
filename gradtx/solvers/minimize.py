"""`minimize` and `least_squares`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import is_narrow
from gradtx.arrays.label import Label
from gradtx.arrays.placement import device_count
from gradtx.core.algebra import chain
from gradtx.core.leaves import Layout
from gradtx.core.optimizer import Optimizer
from gradtx.core.rule import Rule
from gradtx.core.transformation import Stage, for_compiling, rule_of
from gradtx.curvature.operator import Loss, scalar_loss
from gradtx.data import as_arguments, as_start
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import JoinedSpace, Space, Vector
from gradtx.progress_bar import Bar
from gradtx.proximal.penalty import Penalty, penalty_of
from gradtx.second_order.levenberg_marquardt import LevenbergMarquardt
from gradtx.second_order.objective import Objective, Problem
from gradtx.second_order.quasi_newton import bfgs, lbfgs
from gradtx.settings import Interval, Leaves, Tree
from gradtx.solvers.bounds import admits_a_value, as_bounds
from gradtx.solvers.implicit import Inputs, differentiable
from gradtx.solvers.loop import DENSE_LIMIT, Plan, Run, solve
from gradtx.solvers.result import BAD_BOUNDS, CONVERGED, RUNNING, STATUSES, History, Result
from gradtx.staging.compiling import call_compiled, partition
from gradtx.staging.tracing import trace


class _Options(NamedTuple):
    squares: bool
    max_steps: int
    has_aux: bool
    history: bool | str
    progress: bool


def minimize(
    fun: Callable,
    params: Tree,
    *,
    args: tuple = (),
    method: Stage | None = None,
    max_steps: int = 2000,
    bounds: tuple[Tree, Tree] | None = None,
    has_aux: bool = False,
    history: bool | Literal["params"] = False,
    progress: bool = False,
) -> Result:
    """Find a local minimum of the deterministic loss `fun(params, *args)`.

    It runs as one compiled loop, works under `jit`, `vmap` and `grad`, and has no tolerance: it
    stops when the Hessian shows that the remaining decrease is below the loss's rounding error.

    Args:
        fun: returns a scalar, or with `has_aux` a scalar and anything else.
        params: the start: a tree of arrays, a number, or a list of numbers.
        args: more arguments for `fun`.
        method: any gradtx or Optax transformation. By default `bfgs()` for up to 500 parameters
            and `lbfgs()` beyond. When it stalls, Newton steps finish and check the run.
            The penalties of its proximal stages count as part of the loss.
        max_steps: the most steps to take.
        bounds: `(lower, upper)`, each a scalar or a tree like `params`. `fun` is never called
            outside them.
        has_aux: whether `fun` has a second output, which the result gives at the solution.
        history: record the loss at every step; with "params", the parameters too.
        progress: show a progress bar.

    >>> rosenbrock = lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
    >>> result = gradtx.minimize(rosenbrock, [-1.2, 1])
    >>> print(result.status, result.params.round(4))
    converged [1. 1.]
    """
    options = _Options(False, max_steps, has_aux, history, progress)
    return _call(fun, params, args, bounds, method, options)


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

    The method is Levenberg-Marquardt in a scaled trust region. Past 1,000 parameters, or 30 million
    entries, it never forms the Jacobian. Otherwise as `minimize`.

    >>> t = jnp.linspace(0, 1, 20)
    >>> misfit = lambda p, y: p["size"] * jnp.exp(-p["rate"] * t) - y
    >>> result = gradtx.least_squares(misfit, {"size": 1, "rate": 1}, args=(5e4 * jnp.exp(-3 * t),))
    >>> print(f"{result.params['size']:.0f} {result.params['rate']:.4f}")
    50000 3.0000
    """
    options = _Options(True, max_steps, has_aux, history, progress)
    return _call(residuals, params, args, bounds, None, options)


def _call(
    fun: Callable, params: Tree, args: Any, bounds: Any, method: Stage | None, options: _Options
) -> Result:
    if not callable(fun):
        raise TypeError(f"the first argument must be a function of the parameters, not {fun!r}")
    if isinstance(method, str):
        raise TypeError(f"method must be a transformation such as gradtx.lbfgs(), not {method!r}")
    if method is not None and any(rule.freezes for rule in rule_of(method).walk()):
        raise ValueError(
            "a solver's last steps move every parameter, frozen or not: let the loss close over "
            "those that must stay, or give them equal bounds"
        )
    if options.history not in (False, True, "params"):
        raise ValueError(f'history must be False, True or "params", not {options.history!r}')
    options = options._replace(max_steps=_STEPS.check("max_steps", options.max_steps))
    params = as_start(params)
    args, bounds = as_arguments(args), as_bounds(bounds, params)
    layout = Layout(params)
    trained = layout.place(layout.trainable)
    rule = None if method is None else for_compiling(chain(method), trained).rule

    def outputs(leaves: Leaves, *args: Any) -> tuple[Tree, Any]:
        # Narrow parameters are solved for in float32 and rounded once, at the end.
        out = fun(layout.place(leaves, layout.leaves), *args)
        if options.has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError("with has_aux=True the function must return a pair (loss, aux)")
        main, aux = out if options.has_aux else (out, None)
        return main if options.squares else scalar_loss(main), aux

    with v.full_precision():
        traced = trace(outputs, layout.types, *args)
        # Only a function of the user's, such as `newton_cg`'s curvature, can want `args` again.
        args = () if rule is None or partition(rule)[0].is_closed else args
        result = call_compiled(_minimize, traced, rule, args, options, (trained, bounds))

    if result.history and not isinstance(result.steps, jax.core.Tracer):
        length = int(result.steps) + 1
        result = result._replace(history=jax.tree.map(lambda x: x[:length], result.history))
    return result._replace(params=layout.place(result.params, layout.leaves))


_STEPS = Interval(0, 2**31 - 1, integer=True)


def _minimize(
    fun: Callable, method: Rule | None, args: tuple, options: _Options, data: tuple
) -> Result:
    params, bounds = data
    given = Layout(params)
    space = Space(Layout(given.place(given.arrays)))
    # The default methods know nothing of trees. On one array they compile and run sooner.
    joined = method is None and _can_join(space.point)
    space = JoinedSpace(space.layout) if joined else space
    status = jnp.int32(RUNNING)
    if bounds:
        broadcast = lambda x, bound: jnp.broadcast_to(bound, x.shape)
        bounds = tuple(space.split(v.each(broadcast, given.arrays, side)) for side in bounds)
        status = jnp.where(v.everywhere(admits_a_value, *bounds), status, BAD_BOUNDS)
    bar = Bar(options.max_steps) if options.progress else None
    reduce = _half_sum_of_squares if options.squares else scalar_loss

    def methods_space(inputs: Inputs) -> Space:
        return Space(Layout(inputs.start if joined else space.tree(inputs.start)))

    def output(inputs: Inputs, x: Vector) -> Tree:
        return inputs.fun(space.join(x))[0]

    def penalty_in(inputs: Inputs) -> Penalty | None:
        return penalty_of(inputs.method, methods_space(inputs), inputs.bounds)

    def run_on(inputs: Inputs) -> Run:
        at = methods_space(inputs)
        of_leaves = lambda leaves: output(inputs, at.split(leaves))
        problem = Problem(inputs.args, inputs.bounds)
        objective = Objective(at, lambda leaves: reduce(of_leaves(leaves)), problem)
        plan = _plan(inputs.method, penalty_in(inputs), of_leaves, v.size(at.point), options, bar)
        return solve(objective, plan, inputs.status)

    def loss_near(run: Run, inputs: Inputs) -> Loss:
        loss, penalty = lambda x: reduce(output(inputs, x)), penalty_in(inputs)
        sizes = run.envelope_sizes
        return functools.partial(penalty.envelope, loss, sizes) if penalty and sizes else loss

    inputs = Inputs(fun, method, bounds, space.point, args, status)
    penalty = penalty_in(inputs)
    run = differentiable(run_on, loss_near, inputs, bool(bounds and not penalty))
    if bar:
        jax.debug.callback(bar.close, run.steps)

    solution, value = given.restore(space.join(run.best.x)), run.best.value
    x = space.vector(solution, "the solution")
    if any(map(is_narrow, given.trainable)):
        value = reduce(output(inputs, x)) + (penalty.value(x) if penalty else 0)
    history = None
    if run.values is not None:
        history = History(run.values, run.path and jax.vmap(space.tree)(run.path))
    return Result(
        given.pick(solution, "the solution"),
        value,
        run.status == CONVERGED,
        Label(run.status, STATUSES),
        run.steps,
        run.evaluations,
        fun(space.join(x))[1] if options.has_aux else None,
        history,
    )


def _can_join(x: Vector) -> bool:
    return len(x) > 1 and all(a.dtype == x[0].dtype and device_count(a) == 1 for a in x)


def _half_sum_of_squares(residuals: Tree) -> jax.Array:
    vector = v.outputs_as_vector(residuals)
    if not v.size(vector):
        raise ValueError("the function returned no residuals")
    return v.dot(vector, vector) / 2


def _plan(
    chosen: Rule | None,
    penalty: Penalty | None,
    residuals: Callable,
    size: int,
    options: _Options,
    bar: Bar | None,
) -> Plan:
    small, steps = size <= DENSE_LIMIT, options.max_steps
    default = LevenbergMarquardt(residuals) if options.squares else bfgs() if small else lbfgs()
    if penalty or not chosen:
        # A short run is all the method's. A long one leaves room for Newton's method to take over.
        steps = min(steps, max(steps // (3 if small and not options.squares else 2), 200))
    return Plan(
        method=Optimizer(chosen or rule_of(default)),
        max_steps=options.max_steps,
        method_steps=steps,
        automatic=not chosen,
        squares=options.squares,
        penalty=penalty,
        history=options.history,
        report=bar.report if bar else None,
    )
