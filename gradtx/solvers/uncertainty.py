"""How well the data determine the parameters, from a Jacobian or a likelihood's Hessian."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm, sqrt
from gradtx.constraints.bounds import as_bounds
from gradtx.core.leaves import Layout
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import matmul
from gradtx.settings import Leaves, Scalar, Tree
from gradtx.solvers.geometry import (
    DENSE_HESSIAN,
    DENSE_JACOBIAN,
    Axes,
    Geometry,
    Sample,
    column_norms,
)
from gradtx.solvers.precision import Call, in_its_precision
from gradtx.solvers.problem import Options, checked_outputs, space_of, spread
from gradtx.solvers.result import Result
from gradtx.solvers.robust import Noise
from gradtx.solvers.stages import geometry_of, oracle_of
from gradtx.staging.compiling import call_compiled


class Uncertainty(NamedTuple):
    errors: Tree
    covariance: jax.Array
    residuals: jax.Array | None = None
    reduced_chi_square: jax.Array | None = None


def standard_errors(
    residuals: Callable, params: Tree, *, args: tuple = (), bounds: tuple[Tree, Tree] | None = None
) -> Tree:
    """The standard error of each parameter at a solution of `least_squares`.

    These are the roots of the diagonal of `s² (Jᵀ J)⁻¹`, with the noise `s²` estimated from the
    residuals, as in SciPy's `curve_fit`. Residuals that are masked to zero do not count. The error
    of a parameter that the data do not determine is infinite.

    A parameter that a bound holds counts as fixed, with an error of 0. Without `bounds`, that is
    one along which the loss still slopes, while along the others it is level.

    >>> misfit = lambda mean: jnp.array([1.0, 3.0]) - mean
    >>> print(f"{gradtx.standard_errors(misfit, gradtx.least_squares(misfit, 0).params):.3f}")
    1.000
    """

    def run(call: Call) -> Tree:
        count, size = v.size(call.shapes[0]), Layout(call.params).real_size
        if count <= size:
            hint = ". For a negative log-likelihood, use likelihood_errors" * (count == 1)
            raise ValueError(
                f"{count} residuals leave none to estimate the noise of {size} parameters{hint}"
            )
        return uncertainty(call, bounds, Noise()).errors

    return in_its_precision(checked_outputs(residuals, Options(True, 0)), params, args, run)


def likelihood_errors(
    loss: Callable, params: Tree, *, args: tuple = (), bounds: tuple[Tree, Tree] | None = None
) -> Tree:
    """The standard errors at the minimum of a negative log-likelihood, summed over the data.

    These are the roots of the diagonal of the inverse Hessian. Otherwise as `standard_errors`.

    >>> counts = jnp.array([3.0, 5.0, 4.0, 4.0])
    >>> poisson = lambda rate: (rate - counts * jnp.log(rate)).sum()
    >>> print(f"{gradtx.likelihood_errors(poisson, gradtx.minimize(poisson, 1).params):.3f}")
    1.000
    """
    run = lambda call: uncertainty(call, bounds, None).errors
    return in_its_precision(checked_outputs(loss, Options(False, 0)), params, args, run)


def uncertainty(
    call: Call, bounds: Any, noise: Noise | None, result: Result | None = None
) -> Uncertainty:
    """Of a fit whose residuals have that `noise`, or of a likelihood if there is none.

    With the `result` that it ended in, what the solver could not determine has no finite error.
    """
    layout, geometry = Layout(call.params), geometry_of(call, noise is not None)
    most = DENSE_JACOBIAN if noise else DENSE_HESSIAN
    v.check_dense(layout.real_size, most, "a covariance", "fewer")
    if geometry is None:
        raise ValueError("the Jacobian has too many entries for a covariance: use fewer residuals")
    given = layout.trainable, as_bounds(bounds, call.params)
    ending = result and (result.success, layout.pick(result.undetermined, "the result"))

    stage = functools.partial(call_compiled, hasty=call.can_stage(given))
    like, limits, x = stage(_as_vectors, given)
    evaluated = oracle_of(call, geometry, like, limits).evaluate(x)  # As the solver compiled it.
    found = stage(_from_derivatives, geometry, noise, (like, limits, ending, *evaluated))
    return found._replace(errors=layout.place(found.errors))


def _as_vectors(data: tuple[Leaves, Any]) -> tuple:
    space = space_of(data[0], True)
    return space.join(space.point), spread(space, data[1])[0], space.point


def _from_derivatives(geometry: Geometry, noise: Noise | None, data: tuple) -> Uncertainty:
    like, bounds, ending, point, matrix = data
    space = space_of(like, True)
    if noise:
        jacobian, residuals = matrix
        point = point._replace(gradient=[matmul(noise.influence(residuals), jacobian)])
    point, frozen, bounds = jax.lax.stop_gradient((point, matrix, bounds))
    sample = geometry.sample(point, frozen)
    if not (bounds or ending):
        scale = column_norms(frozen[0]) if noise else jnp.sqrt(abs(jnp.diag(frozen)))
        bounds = _implied_bounds(sample, scale, geometry.eps)
    axes = geometry.axes(sample, bounds)
    is_firm, units = axes.resolved & (axes.curvatures > 0), v.nonzero(axes.scale)

    is_loose = _has_share(axes, ~is_firm, geometry.eps)
    is_loose |= (axes.resolved & (axes.curvatures < 0)).any()  # This is no minimum.
    if ending:
        is_loose |= ~ending[0] | (space.split(ending[1])[0] != 0)
    if free := geometry.domain(bounds, point.x).free_entries(point):
        is_loose &= free[0] != 0

    basis = jnp.where(is_firm, axes.directions * jax.lax.rsqrt(axes.curvatures), 0)
    deviation: Scalar = 1.0
    misfit: tuple = ()
    if noise:
        images = matmul(jacobian, basis)
        curvature = matmul(images.T, images)
        counted = (residuals != 0) | jacobian.any(axis=1)
        deviation = noise.deviation(residuals, counted, is_firm.sum())
        freedom = (counted.sum() - is_firm.sum()).astype(residuals.dtype)
        misfit = residuals, jnp.where(freedom > 0, (residuals**2).sum() / freedom, jnp.nan)
    else:
        curvature = matmul(basis.T, matmul(matrix, basis))
    unitless = _inverse(curvature, units[:, None] * basis)
    spreads = jnp.where(jnp.diag(unitless) == 0, 0, deviation / units)
    errors = jnp.where(is_loose, jnp.inf, sqrt(jnp.diag(unitless)) * spreads)
    covariance = spreads[:, None] * unitless * spreads
    covariance = jnp.where(jnp.isinf(errors) | jnp.isinf(errors)[:, None], jnp.inf, covariance)
    return Uncertainty(space.join([errors]), covariance, *misfit)


def _has_share(axes: Axes, chosen: jax.Array, eps: float) -> jax.Array:
    """The parameters that have no effect, or that move along some of the `chosen` axes."""
    shares = jnp.where(chosen, (axes.scale[:, None] * axes.directions) ** 2, 0)
    return (shares.sum(axis=1) > eps) | (axes.scale == 0)


def _inverse(curvature: jax.Array, basis: jax.Array) -> jax.Array:
    """Of a curvature that is the identity in `basis`. The series gives it two derivatives."""
    excess = curvature - (identity := jnp.eye(len(curvature), dtype=curvature.dtype))
    return matmul(matmul(basis, identity - excess + matmul(excess, excess)), basis.T)


def _implied_bounds(sample: Sample, scale: jax.Array, eps: float) -> tuple:
    """They fix each parameter along which the loss slopes, if along all others it is level."""
    x, gradient = sample.point.x[0], sample.point.gradient[0]
    gains = (gradient / v.nonzero(scale)) ** 2 / 2
    is_level = gains <= sample.rounding / 100 + (2 * eps * norm([scale * x])) ** 2
    slopes = gains > 1e3 * sample.rounding
    is_held = slopes & (is_level | slopes).all() & (is_level & (scale > 0)).any()
    return [jnp.where(is_held, x, -jnp.inf)], [jnp.where(is_held, x, jnp.inf)]
