"""How well the data determine the parameters of a fit."""

from collections.abc import Callable

import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.core.leaves import Layout
from gradtx.curvature.operator import jacobian_products
from gradtx.data import as_arguments, as_start
from gradtx.linalg import vectors as v
from gradtx.second_order.levenberg_marquardt import DENSE_PARAMETERS
from gradtx.settings import Tree
from gradtx.staging.compiling import call_compiled
from gradtx.staging.tracing import trace


def standard_errors(residuals: Callable, params: Tree, *, args: tuple = ()) -> Tree:
    """The standard error of each parameter at a solution of `least_squares`.

    These are the roots of the diagonal of `s² (Jᵀ J)⁻¹`, with the noise `s²` estimated from the
    residuals, as in SciPy's `curve_fit`. They know nothing of bounds. The error of a parameter
    that the data do not determine is infinite.

    >>> misfit = lambda mean: jnp.array([1.0, 3.0]) - mean
    >>> print(f"{gradtx.standard_errors(misfit, gradtx.least_squares(misfit, 0).params):.3f}")
    1.000
    """
    layout = Layout(as_start(params))
    of_leaves = lambda leaves, *args: residuals(layout.restore(leaves), *args)
    with v.full_precision():
        traced = trace(of_leaves, layout.types, *as_arguments(args))
        return layout.place(call_compiled(_standard_errors, traced, layout.trainable))


def _standard_errors(residuals: Callable, leaves: list) -> Tree:
    space = v.Space(Layout(leaves))
    v.check_dense(n := v.size(space.point), DENSE_PARAMETERS, "standard_errors", "fewer")
    flat = lambda x: v.outputs_as_vector(residuals(space.join(x)))
    values, push, _ = jacobian_products(flat, space.point)
    if v.size(values) <= n:
        raise ValueError(
            f"{v.size(values)} residuals leave none to estimate the noise of {n} parameters"
        )
    columns = v.dense(push, space.point)
    scale = v.nonzero(abs(columns).max(axis=1))
    directions, singular, _ = jnp.linalg.svd(columns / scale[:, None], full_matrices=False)
    eps = v.epsilon(*space.point)
    lost = singular <= 4 * eps * singular[0]
    spread = jnp.linalg.norm(jnp.where(lost, 0, directions / singular), axis=1) / scale
    errors = spread * norm(values) / (v.size(values) - n) ** 0.5
    undetermined = (lost & (abs(directions) > eps**0.5)).any(axis=1)
    return space.tree(v.unravel(jnp.where(undetermined, jnp.inf, errors), space.point))
