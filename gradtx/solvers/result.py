"""What the solvers return."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.label import Label
from gradtx.settings import Tree
from gradtx.solvers.report import report
from gradtx.staging.compiling import all_concrete

STATUSES = (
    "converged",
    "out of steps",
    "not finite",
    "unbounded",
    "search failed",
    "bad bounds",
    "plateau",
    "infeasible",
    "no root",
)
CONVERGED, OUT_OF_STEPS, NOT_FINITE, UNBOUNDED, SEARCH_FAILED, BAD_BOUNDS, PLATEAU = range(7)
INFEASIBLE, NO_ROOT = 7, 8
RUNNING = -1


def first_that_holds(
    *cases: tuple[jax.Array, int | jax.Array], otherwise: int | jax.Array
) -> jax.Array:
    """`jnp.select` for codes, with each beside its condition."""
    chosen = jnp.int32(otherwise)
    for holds, code in reversed(cases):
        chosen = jnp.where(holds, jnp.int32(code), chosen)
    return chosen


class History(NamedTuple):
    """The start and every step of a run. Under `jit` or `vmap`, NaN pads it to `max_steps + 1`."""

    value: jax.Array
    params: Tree | None


class Result(NamedTuple):
    """The outcome of a solver. A field that does not apply is `None`.

    Attributes:
        params: the best finite point that the run found.
        value: the loss there.
        success: whether `status` is "converged".
        status: why the run ended. It prints as a string and compares equal to it.
        steps: the number of steps taken.
        evaluations: of the loss with its gradient. Hessian products are not counted.
        aux: the loss's second output at `params`, if `has_aux`.
        history: a `History`, if asked for.
        undetermined: like `params`, and true where they can move without changing the loss.
        multipliers: for each constraint, like its function's output. With those of `non_negative`
            at 0 or above, the loss's gradient is their sum times the constraints' gradients.
        errors: of `curve_fit`, like `params`. They are infinite where `undetermined`, and after a
            failed run.
        covariance: a matrix over all entries of `params`, in the order of `jax.tree.leaves`.
        residuals: `y - model(x, params)`, in units of `sigma`.
        reduced_chi_square: their sum of squares for each degree of freedom.
    """

    params: Tree
    value: jax.Array
    success: jax.Array
    status: Label
    steps: jax.Array
    evaluations: jax.Array
    aux: Any = None
    history: History | None = None
    undetermined: Tree = None
    multipliers: list[Tree] | None = None
    errors: Tree = None
    covariance: Any = None
    residuals: Any = None
    reduced_chi_square: jax.Array | None = None

    def __repr__(self) -> str:
        chi_square = self.reduced_chi_square
        if chi_square is not None and all_concrete(chi_square) and not np.ndim(chi_square):
            lines = report(self.params, self.errors, self.covariance, float(chi_square))
            return f"{self.status} {'in' if self.success else 'after'} {self.steps} steps\n{lines}"

        def show(x: Any) -> str:
            if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray):
                return str(x)
            return np.array2string(np.asarray(x), threshold=12, edgeitems=2, precision=7)

        fields = self._asdict()
        shown = {name: show(fields[name]) for name in ("status", "value", "steps", "evaluations")}
        if np.size(self.status.code) > 6 and not isinstance(self.status.code, jax.core.Tracer):
            tally = collections.Counter(np.ravel(self.status)).most_common()
            shown["status"] = ", ".join(f"{count} {word}" for word, count in tally)
        for name in "params", "errors", "multipliers":
            if fields[name] is not None:
                shown[name] = str(jax.tree.map(lambda x: _Plain(show(x)), fields[name]))
        if np.ndim(self.status.code) == 0 and all_concrete(self.undetermined):
            shown |= {"undetermined": names} if (names := _names(self.undetermined)) else {}
        return "\n".join(f"{name:>11}: {text}" for name, text in shown.items())


def _names(mask: Tree, most: int = 12) -> str:
    names = [
        jax.tree_util.keystr(path) + str(index.tolist()) * bool(index.size)
        for path, leaf in jax.tree.leaves_with_path(mask)
        for index in np.argwhere(leaf)[: most + 1]
    ]
    return ", ".join(f"params{name}" for name in names[:most]) + ", ..." * (len(names) > most)


class _Plain(str):
    def __repr__(self) -> str:
        return str(self)
