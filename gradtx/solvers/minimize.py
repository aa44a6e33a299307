"""`minimize` and `least_squares`."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax

from gradtx.core.algebra import chain
from gradtx.core.leaves import Layout
from gradtx.core.transformation import Stage, for_compiling, rule_of
from gradtx.curvature.operator import scalar_loss
from gradtx.linalg import vectors as v
from gradtx.settings import Interval, Tree
from gradtx.solvers.bounds import as_bounds
from gradtx.solvers.drivers import Options, as_one_program, in_stages
from gradtx.solvers.precision import Call, in_its_precision
from gradtx.solvers.result import Result
from gradtx.staging.compiling import call_compiled, partition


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

    It works under `jit`, `vmap` and `grad`, and has no tolerance: it succeeds where the loss rises
    clear of its own noise in every direction. Float64 NumPy input gets a float64 answer.

    Args:
        fun: returns a scalar, or with `has_aux` a scalar and anything else.
        params: the start: a tree of arrays, a number, or a list of numbers.
        args: more arguments for `fun`.
        method: any gradtx or Optax transformation. By default Newton's method for up to 20
            parameters, `bfgs()` up to 500 and `lbfgs()` beyond. Newton steps finish every run.
            The penalties of its proximal stages count as part of the loss.
        max_steps: the most steps to take.
        bounds: `(lower, upper)`, each a scalar or a tree with some of the keys of `params`.
            `fun` is never called outside them.
        has_aux: whether `fun` has a second output, which the result gives at the solution.
        history: record the loss at every step; with "params", the parameters too.
        progress: show a progress bar.

    >>> rosenbrock = lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
    >>> result = gradtx.minimize(rosenbrock, [-1.2, 1])
    >>> print(result.status, result.params.round(4))
    converged [1. 1.]
    """
    options = Options(False, max_steps, has_aux, history, progress)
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

    The method is Levenberg-Marquardt in a scaled trust region. It never forms a Jacobian that is
    past 1,000 both ways, or past 30 million entries. Otherwise as `minimize`.

    >>> t = jnp.linspace(0, 1, 20)
    >>> misfit = lambda p, y: p["size"] * jnp.exp(-p["rate"] * t) - y
    >>> result = gradtx.least_squares(misfit, {"size": 1, "rate": 1}, args=(5e4 * jnp.exp(-3 * t),))
    >>> print(f"{result.params['size']:.0f} {result.params['rate']:.4f}")
    50000 3.0000
    """
    options = Options(True, max_steps, has_aux, history, progress)
    return _call(residuals, params, args, bounds, None, options)


def _call(
    fun: Callable, params: Tree, args: Any, bounds: Any, method: Stage | None, options: Options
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
    run = functools.partial(_run, bounds, method, options)
    return in_its_precision(functools.partial(_outputs, fun, options), params, args, run)


_STEPS = Interval(0, 2**31 - 1, integer=True)


def _outputs(fun: Callable, options: Options, params: Tree, *args: Any) -> tuple[Any, Any]:
    """The loss or the residuals, and the second output."""
    out = fun(params, *args)
    if options.has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("with has_aux=True the function must return a pair (loss, aux)")
    main, aux = out if options.has_aux else (out, None)
    if not options.squares:
        return scalar_loss(main), aux
    if not v.size(residuals := v.outputs_as_vector(main)):
        raise ValueError("the function returned no residuals")
    return residuals, aux


def _run(bounds: Any, method: Stage | None, options: Options, call: Call) -> Result:
    layout = Layout(call.params)
    data = layout.place(layout.trainable), as_bounds(bounds, call.params)
    rule = None if method is None else for_compiling(chain(method), data[0]).rule
    result = in_stages(call, options, data) if rule is None else None
    if result is None:
        # Only a function of the user's, such as `newton_cg`'s curvature, can want `args` again.
        args = () if rule is None or partition(rule)[0].is_closed else call.args
        result = call_compiled(as_one_program, call.traced, rule, args, options, data)
    if result.history and not isinstance(result.steps, jax.core.Tracer):
        length = int(result.steps) + 1
        result = result._replace(history=jax.tree.map(lambda x: x[:length], result.history))
    params, undetermined = (
        layout.place(result.params, layout.leaves),
        layout.place(result.undetermined),
    )
    return result._replace(params=params, undetermined=undetermined)
