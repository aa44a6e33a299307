"""How badly a loss is conditioned, and what kind of point this is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.label import Label
from gradtx.arrays.numerics import norm
from gradtx.constraints.bounds import as_bounds
from gradtx.constraints.kinds import Constraints, Values, as_constraints, outputs_of, values_of
from gradtx.curvature.constrained import restricted
from gradtx.curvature.eigen import EXACT_BOTTOM, both_ends
from gradtx.curvature.local import Estimate, Local, Query
from gradtx.linalg import vectors as v
from gradtx.linalg.conjugate_gradient import conjugate_gradient
from gradtx.linalg.lanczos import Eigenpair, top_eigenpair
from gradtx.settings import Count, Leaves, OptionalCount, Tree, checked
from gradtx.staging.tracing import trace

KINDS = "unresolved", "minimum", "maximum", "saddle", "degenerate", "not stationary", "infeasible"


class Condition(NamedTuple):
    """A condition number. If it has not `converged`, `value` is a lower bound and `error` infinite.

    It is `singular`, and infinite, when it is past `threshold`, where rounding decides it.
    """

    value: jax.Array
    error: jax.Array
    converged: jax.Array
    singular: jax.Array
    threshold: jax.Array

    @property
    def failed(self) -> jax.Array:
        return jnp.isnan(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        if isinstance(self.value, jax.core.Tracer) or self.value.ndim:
            return repr(self)
        if self.singular:
            return f"infinite: singular, past {self.threshold:.1e}"
        return str(Estimate(*self[:3])) if self.converged else f"at least {self.value:.3g}"


def condition(local: Local, low: Eigenpair, high: Eigenpair, max_products: int) -> Condition:
    top = jnp.maximum(abs(low.value), abs(high.value))
    noise = local.resolution * top
    if local.n <= EXACT_BOTTOM:
        bottom = Estimate(abs(local.eigh[0]).min(), noise, jnp.array(True))
    else:

        def innermost() -> Estimate:
            scaled = lambda u: v.scaled(1 / top, local.product(u))
            square = lambda u: v.scaled(-1, scaled(scaled(u)))
            pair = top_eigenpair(square, local.random(), 1e-4, max_products // 2, width=20)
            size = norm(local.product(pair.vector))
            error = size - top * jnp.sqrt(jnp.maximum((size / top) ** 2 - pair.error, 0))
            return Estimate(size, error, pair.converged & (error < size / 10))

        nearer = v.select(abs(low.value) < abs(high.value), low, high)
        indefinite = (low.value < -noise) & (high.value > noise)
        bottom = v.when(
            indefinite, innermost, Estimate(abs(nearer.value), nearer.error, nearer.converged)
        )
    singular = bottom.value <= noise
    converged = singular | bottom.converged & jnp.where(
        top == high.value, high.converged, low.converged
    )
    value = jnp.where(singular, jnp.inf, top / bottom.value)
    top_error = jnp.where(top == high.value, high.error, low.error)
    error = (top + top_error) / jnp.maximum(bottom.value - bottom.error, 0) - value
    error = jnp.where(singular, 0, jnp.where(converged, error, jnp.inf))
    return Condition(value, error, converged, singular, jnp.asarray(1 / local.resolution))


def _condition_number(local: Local, max_products: int) -> Condition:
    return condition(local, *both_ends(local, max_products), max_products)


@checked
def condition_number(
    fun: Callable,
    params: Tree,
    *args: Any,
    max_products: Count = 1000,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Condition:
    """The largest magnitude among the Hessian's eigenvalues over the smallest.

    Exact up to 2,048 parameters. It is singular past `1 / ((4 + sqrt(min(n, 2048))) * eps)`.

    >>> print(gradtx.curvature.condition_number(lambda p: 5 * p[0] ** 2 + p[1] ** 2, [1, 1]))
    5 ± 2e-05
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_condition_number, max_products)


class Classification(NamedTuple):
    """The `kind` of a point, the ends of its spectrum, and a unit direction that curves down.

    `escape` is zero if no such direction was found.
    """

    kind: Label
    smallest: Estimate
    largest: Estimate
    escape: Tree

    @property
    def failed(self) -> jax.Array:
        return self.largest.failed


def _in_own_units(local: Local, tolerance: float) -> jax.Array:
    """A second look at a degenerate point, whose parameters may only differ widely in scale."""
    diagonal = jnp.diag(local.hessian)
    scale, sign = jnp.sqrt(abs(diagonal)), jnp.sign(diagonal[0])
    matrix = sign * local.hessian / scale / scale[:, None]
    # The factor, and so the step, is NaN unless the matrix is safely definite.
    factor = jnp.linalg.cholesky(
        matrix - local.n * local.resolution * jnp.eye(local.n, dtype=scale.dtype)
    )
    step = jax.scipy.linalg.cho_solve((factor, True), v.ravel(local.gradient) / scale) / scale
    settled = (abs(step) <= tolerance * abs(v.ravel(local.x))).all()
    kind = jnp.where(sign > 0, KINDS.index("minimum"), KINDS.index("maximum"))
    return jnp.where(settled, kind, KINDS.index("degenerate"))


def _tolerance(local: Local) -> float:
    return max(local.eps**0.5, 1e-6)


def classification(local: Local, low: Eigenpair, high: Eigenpair) -> Classification:
    top = jnp.maximum(abs(low.value), abs(high.value))
    size, tolerance = jnp.maximum(norm(local.x), 1), _tolerance(local)
    # Damping keeps the gradient's rounding error, along a flat direction, from counting as a step.
    damping = (1e-3 + 16 * local.eps / tolerance) * top
    damped = lambda u: v.add_scaled(local.product(u), damping, u)
    stationary = conjugate_gradient(damped, local.gradient, 1e-2, 50).length <= tolerance * size

    # Just off a valley floor, its flat direction curves by about as much as the gradient is large.
    zero = local.resolution * top + 4 * norm(local.gradient) / size
    falls, rises = low.value < -zero, high.value > zero
    # Lanczos values lie inside the spectrum, so they prove a sign but cannot rule one out.
    resolved = (falls | low.converged) & (rises | high.converged)
    cases = {
        "not stationary": ~stationary,
        "saddle": falls & rises,
        "unresolved": ~resolved,
        "minimum": low.value - low.error > zero - local.resolution * top,
        "maximum": high.value + high.error < local.resolution * top - zero,
    }
    code = jnp.select(
        list(cases.values()), list(map(KINDS.index, cases)), KINDS.index("degenerate")
    ).astype(int)
    if local.n <= EXACT_BOTTOM:
        code = v.when(
            code == KINDS.index("degenerate"), lambda: _in_own_units(local, tolerance), code
        )
    downhill = jnp.where(v.dot(low.vector, local.gradient) > 0, -1, 1) * falls
    escape = local.space.tree(v.scaled(downhill, low.vector))
    return Classification(Label(code, KINDS), Estimate(*low[:3]), Estimate(*high[:3]), escape)


def _classify(local: Local, max_products: int) -> Classification:
    return classification(local, *both_ends(local, max_products))


def _classify_within(local: Local, max_products: int, bounds: Any, values: Any) -> Classification:
    inside, is_feasible, has_room, presses = restricted(local, bounds, values, _tolerance(local))
    found = _classify(inside, max_products)
    code = jnp.where(presses & (found.kind == "maximum"), KINDS.index("saddle"), found.kind.code)
    code = jnp.where(is_feasible, code, KINDS.index("infeasible"))
    shown = lambda end: end._replace(value=jnp.where(has_room, end.value, jnp.inf))
    return Classification(
        Label(code, KINDS), shown(found.smallest), shown(found.largest), found.escape
    )


@checked
def classify(
    fun: Callable,
    params: Tree,
    *args: Any,
    bounds: tuple[Tree, Tree] | None = None,
    constraints: Constraints = (),
    max_products: Count = 1000,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Classification:
    """Whether this is a "minimum", "maximum" or "saddle", "degenerate", or "not stationary".

    A point is stationary when Newton's step is below `max(sqrt(eps), 1e-6) * max(|params|, 1)`,
    whatever the loss's scale. Past 2,048 parameters the answer is "unresolved" if Lanczos cannot
    settle the sign of an end of the spectrum.

    With `bounds` or `constraints`, as for `minimize`, the point may be "infeasible". Otherwise the
    Lagrangian is classified along the directions that the limits which hold the point leave open.
    The ends of the spectrum are of those directions, and infinite if there is none.

    >>> gradtx.curvature.classify(lambda p: p[0] ** 2 - p[1] ** 2, [0, 0]).kind
    'saddle'
    """
    query, constraints = Query(fun, params, args, batch_size, key), as_constraints(constraints)
    if bounds is None and not constraints:
        return query.answer(_classify, max_products)
    layout = query.layout

    def values(leaves: Leaves, *args: Any) -> Values:
        params = layout.place(leaves, layout.leaves)
        return values_of(constraints, outputs_of(constraints, params, *args))

    with v.full_precision():
        traced = trace(values, layout.types, *query.args) if constraints else None
    bounds = as_bounds(bounds, layout.place(layout.trainable))
    return query.answer(_classify_within, max_products, bounds, traced)
