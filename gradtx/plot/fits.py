"""A fitted curve with its data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.axes_grid1 import make_axes_locatable

from gradtx.core.leaves import Layout
from gradtx.curvature.operator import jacobian_matrix
from gradtx.plot.style import axes, legend, line
from gradtx.solvers.measurements import checked_data
from gradtx.solvers.precision import Call, in_its_precision
from gradtx.solvers.problem import main_output, space_of
from gradtx.solvers.result import Result


def _curve_and_band(covariance: Any, call: Call) -> tuple[jax.Array, jax.Array]:
    space = space_of(Layout(call.params).trainable, True)
    curve, jacobian = jacobian_matrix(main_output(call.traced, space), space.point)
    return curve, jnp.sqrt(((jacobian @ covariance) * jacobian).sum(axis=1).clip(0))


def curve_fit(
    model: Callable, x: Any, y: Any, result: Result, *, sigma: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw the data, the curve that `gradtx.curve_fit` found, and the residuals underneath.

    The band is two standard errors of the curve, and is left out if a parameter's is infinite.
    `sigma` gives the data error bars. Unless `x` is one number a point, the points are numbered.

    >>> line, x, y = lambda x, p: p[0] * x + p[1], [1, 2, 3, 4], [3, 5.2, 6.8, 9.1]
    >>> ax = gradtx.plot.curve_fit(line, x, y, gradtx.curve_fit(line, x, y, [1, 0]))
    """
    if getattr(result, "covariance", None) is None or np.ndim(result.value):
        raise ValueError("expected the result of one gradtx.curve_fit")
    x, y, sigma = checked_data(model, x, y, result.params, sigma)
    if np.iscomplexobj(y):
        raise TypeError("y is complex, and the picture has one vertical axis")
    if np.shape(sigma) not in ((), y.shape):
        sigma = np.linalg.norm(sigma, axis=1)  # Of Cholesky's factor.
    places = along = np.arange(y.size)
    if is_axis := getattr(x, "shape", None) == y.shape == (y.size,) and jnp.issubdtype(
        x.dtype, jnp.floating
    ):
        places = np.asarray(x)
        is_wide = 0 < 1e3 * places.min() < places.max()
        spaced: Any = np.geomspace if is_wide else np.linspace
        x = along = spaced(places.min(), places.max(), 300, dtype=places.dtype)
    shape = along.shape if is_axis else y.shape
    predict = lambda params, x: ([jnp.broadcast_to(model(x, params), shape)], None)
    run = functools.partial(_curve_and_band, result.covariance)
    curve, error = map(np.asarray, in_its_precision(predict, result.params, (x,), run))

    ax = axes(ax, "", "y")
    bars = None if sigma is None else np.where(np.isfinite(sigma), sigma, 0 * y).ravel()
    entries: list = [
        (ax.errorbar(places, np.ravel(y), bars, fmt=".", color="black", linewidth=0.6), "data"),
        (
            ax.plot(along, curve, **line(0))[0],
            "fit" if result.success else f"fit ({result.status})",
        ),
    ]
    if np.isfinite(result.covariance).all():
        band = ax.fill_between(along, curve - 2 * error, curve + 2 * error, alpha=0.3, **line(0))
        entries.append((band, "two standard errors"))
    legend(ax, entries)
    below = make_axes_locatable(ax).append_axes("bottom", "30%", pad=0.1, sharex=ax)
    axes(below, "x" if is_axis else "point", "residual").axhline(0, **line(0))
    below.plot(places, np.ravel(result.residuals), ".", color="black")
    ax.tick_params(labelbottom=False)
    if is_axis and is_wide:
        ax.set_xscale("log")
    return ax
