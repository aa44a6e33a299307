"""How well the data determine the parameters of a fit."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.core.leaves import Layout
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import JoinedSpace
from gradtx.settings import Tree
from gradtx.solvers.bounds import as_bounds, as_vectors
from gradtx.solvers.derivatives import with_derivatives
from gradtx.solvers.geometry import DENSE_JACOBIAN, Jacobian, column_norms
from gradtx.solvers.precision import Call, in_its_precision
from gradtx.staging.compiling import call_compiled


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
    as_vector = lambda *args: v.outputs_as_vector(residuals(*args))
    return in_its_precision(as_vector, params, args, functools.partial(_run, bounds))


def _run(bounds: Any, call: Call) -> Tree:
    layout, count = Layout(call.params), v.size(call.shapes)
    v.check_dense(size := layout.real_size, DENSE_JACOBIAN, "standard_errors", "fewer")
    if count <= size:
        raise ValueError(f"{count} residuals leave none to estimate the noise of {size} parameters")
    data = layout.trainable, as_bounds(bounds, call.params)
    return layout.place(call_compiled(_standard_errors, call.traced, data))


def _standard_errors(residuals: Callable, data: tuple) -> Tree:
    space = JoinedSpace(Layout(data[0]))
    fun, bounds = with_derivatives(residuals), as_vectors(data[1], space)
    geometry = Jacobian(v.epsilon(*space.point), ())
    point, (jacobian, values) = geometry.evaluate(lambda x: fun(space.join(x)), None, space.point)
    norms = column_norms(jacobian)
    jacobian_in_units = jacobian / v.nonzero(norms)
    if free := geometry.domain(bounds, point.x).free_entries(point):
        is_free = v.ravel(free) != 0
    else:
        gains = (point.gradient[0] / v.nonzero(norms)) ** 2 / 2
        rounding = geometry.sample(point, (jacobian, values)).rounding
        is_level = gains <= rounding / 100 + (2 * geometry.eps * norm([norms * point.x[0]])) ** 2
        is_held = gains > 1e3 * rounding
        is_free = ~(is_held & (is_level | is_held).all() & (is_level & (norms > 0)).any())

    _, singular, directions = jnp.linalg.svd(jacobian_in_units * is_free, full_matrices=False)
    is_lost = (singular <= 4 * geometry.eps * singular[0])[:, None]
    spreads = jnp.linalg.norm(jnp.where(is_lost, 0, directions / singular[:, None]), axis=0)
    is_undetermined = (is_lost & (abs(directions) > geometry.eps**0.5)).any(axis=0)
    freedom = ((values != 0) | jacobian.any(axis=1)).sum() - (~is_lost).sum()
    errors = spreads / v.nonzero(norms) * norm([values]) / jnp.sqrt(freedom.astype(values.dtype))
    errors = jnp.where(is_undetermined | (freedom <= 0), jnp.inf, errors)
    return space.tree([jnp.where(is_free, errors, 0)])
