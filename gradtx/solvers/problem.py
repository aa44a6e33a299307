"""What a solver is given, how it sees that as vectors, and how a run becomes a result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import is_narrow
from gradtx.arrays.label import Label
from gradtx.arrays.placement import device_count
from gradtx.constraints.bounds import admits_a_value, as_vectors
from gradtx.core.leaves import Layout
from gradtx.curvature.operator import scalar_loss
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import JoinedSpace, Space, Vector
from gradtx.proximal.penalty import Penalty
from gradtx.settings import Tree
from gradtx.solvers.derivatives import with_derivatives
from gradtx.solvers.geometry import FEW_PARAMETERS, half_sum_of_squares
from gradtx.solvers.magnification import magnified
from gradtx.solvers.record import Run
from gradtx.solvers.result import BAD_BOUNDS, CONVERGED, RUNNING, STATUSES, History, Result


class Options(NamedTuple):
    squares: bool
    max_steps: int
    has_aux: bool = False
    history: bool | str = False
    progress: bool = False
    newton_up_to: int = FEW_PARAMETERS  # With more parameters, a quasi-Newton method goes first.
    hasty: bool = False  # Python drives the solve, and compiling takes longer than running.

    def begins_with_newton(self, method: Any, size: int) -> bool:
        return method is None and (self.squares or size <= self.newton_up_to)


class Start(NamedTuple):
    params: Tree  # With `None` for what cannot be trained.
    bounds: tuple[list, list] | None
    steps: Any = 0  # Those that earlier solves have taken out of `max_steps`.


def checked_outputs(fun: Callable, options: Options) -> Callable[..., tuple[Any, Any]]:
    """The user's function, made to give a loss or a vector of residuals, and then `aux`."""
    if not callable(fun):
        raise TypeError(f"the first argument must be a function of the parameters, not {fun!r}")

    def outputs(params: Tree, *args: Any) -> tuple[Any, Any]:
        out = fun(params, *args)
        if options.has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError("with has_aux=True the function must return a pair (loss, aux)")
        main, aux = out if options.has_aux else (out, None)
        if not options.squares:
            return scalar_loss(main), aux
        if not v.size(residuals := v.outputs_as_vector(main)):
            raise ValueError("the function returned no residuals")
        return residuals, aux

    return outputs


def space_of(params: Tree, joined: bool) -> Space:
    given = Layout(params)
    return (JoinedSpace if joined else Space)(Layout(given.place(given.arrays)))


def can_join(params: Tree) -> bool:
    x = space_of(params, False).point
    return all(a.dtype == x[0].dtype and device_count(a) == 1 for a in x)


def main_output(fun: Callable, space: Space, magnification: Any = None) -> Callable[[Vector], Any]:
    """`fun` takes the trainable leaves, and gives a pair whose second part is `aux`."""
    main = with_derivatives(lambda leaves: fun(leaves)[0])
    return magnified(lambda x: main(space.join(x)), magnification)


def spread(space: Space, bounds: Any) -> tuple[Any, jax.Array]:
    """The bounds as vectors, and the status that they give."""
    if not bounds:
        return None, jnp.int32(RUNNING)
    bounds = as_vectors(bounds, space)
    return bounds, jnp.int32(jnp.where(v.everywhere(admits_a_value, *bounds), RUNNING, BAD_BOUNDS))


def result_of(
    fun: Any, penalty: Penalty | None, options: Options, joined: bool, data: tuple[Tree, Run]
) -> Result:
    """From the start's parameters and the run. Its own parameters are a list of leaves."""
    given, space, run = Layout(data[0]), space_of(data[0], joined), data[1]
    solution = given.restore(space.join(run.best.x))
    value = run.true_loss(run.best.value)
    x = space.vector(solution, "the solution")
    if any(map(is_narrow, given.trainable)):
        main = fun(space.join(x))[0]
        value = half_sum_of_squares(main) if options.squares else jax.tree.leaves(main)[0]
        value += penalty.value(x) if penalty else 0
    history = None
    if run.values is not None:
        history = History(run.values, run.path and jax.vmap(space.tree)(run.path))
    success = run.status == CONVERGED
    return Result(
        params=given.pick(solution, "the solution"),
        value=value,
        success=success,
        status=Label(run.status, STATUSES),
        steps=run.steps,
        evaluations=run.evaluations,
        aux=fun(space.join(x))[1] if options.has_aux else None,
        history=history,
        undetermined=[(mask != 0) & success for mask in space.join(run.undetermined)],
        multipliers=run.multipliers,
    )
