"""`curve_fit`."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from gradtx.linalg import vectors as v
from gradtx.settings import Interval, Scalar, Tree, signature
from gradtx.solvers.measurements import checked_data
from gradtx.solvers.minimize import least_squares
from gradtx.solvers.precision import in_its_precision
from gradtx.solvers.problem import Options, checked_outputs
from gradtx.solvers.result import Result
from gradtx.solvers.robust import LOSSES, Noise
from gradtx.solvers.uncertainty import uncertainty

_SCALE = Interval(0, brackets="()")


def curve_fit(
    model: Callable,
    x: Tree,
    y: Any,
    params: Tree,
    *,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: tuple[Tree, Tree] | None = None,
    loss: Literal["linear", "soft_l1", "huber", "cauchy", "arctan"] = "linear",
    f_scale: Scalar = 1.0,
    max_steps: int = 2000,
) -> Result:
    """Fit `model(x, params)` to `y` by `least_squares`, with an error for each parameter.

    The result has `errors`, `covariance`, `residuals` and `reduced_chi_square`, and prints as a
    report. It works under `jit`, `vmap` and `grad`.

    Args:
        model: returns an array like `y`.
        x: an array, or any tree of them.
        y: the data.
        params: the start: a tree of arrays, a number, or a list of numbers.
        sigma: the standard deviation of `y`, as a number or an array like it, or its covariance
            matrix. An infinite deviation leaves a point out.
        absolute_sigma: take `sigma` at its word. Otherwise it gives only relative weights, and the
            scatter of the residuals sets the size of the errors.
        bounds: as for `minimize`. A parameter that a bound holds has an error of 0.
        loss: one of SciPy's robust losses, which give outliers less weight.
        f_scale: the residual, in units of `sigma`, beyond which such a loss departs from a square.
        max_steps: the most steps to take.

    >>> line = lambda x, p: p["slope"] * x + p["offset"]
    >>> print(gradtx.curve_fit(line, [1, 2, 3, 4], [3, 5.2, 6.8, 9.1], {"slope": 1, "offset": 0}))
    converged in ... steps
      offset  1.05 ± 0.26
      slope   1.990 ± 0.093
    reduced chi-square 0.0435
    correlations
      offset, slope  -0.913
    """
    if not callable(model):
        raise TypeError(f"the first argument must be a function model(x, params), not {model!r}")
    needed = [p for p in signature(model).parameters.values() if p.default is p.empty]
    if sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in needed) > 2:
        raise TypeError("expected model(x, params): for SciPy's f, pass lambda x, p: f(x, *p)")
    if loss not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {loss!r}")
    data = checked_data(model, x, y, params, sigma)
    noise = Noise(loss, _SCALE.check("f_scale", f_scale), bool(absolute_sigma))
    residuals = functools.partial(_residuals, model)

    def softened(params: Tree, *data: Any) -> list:
        return list(map(noise.softened, v.outputs_as_vector(residuals(params, *data))))

    fitted = residuals if loss == "linear" else softened
    result = least_squares(fitted, params, args=data, bounds=bounds, max_steps=max_steps)
    run = lambda call: uncertainty(call, bounds, noise, result)
    found = in_its_precision(checked_outputs(residuals, Options(True, 0)), result.params, data, run)
    parts = found.residuals.reshape(-1, *data[1].shape)
    shaped = parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]
    return result._replace(**found._replace(residuals=shaped)._asdict())


def _residuals(model: Callable, params: Tree, x: Tree, y: jax.Array, sigma: Any) -> jax.Array:
    predicted = jnp.asarray(model(x, params))
    if predicted.shape not in ((), y.shape):
        given = jax.tree.map(jnp.shape, x)
        raise ValueError(
            f"y has shape {y.shape}, but the model returns {predicted.shape} for x of shape {given}"
        )
    misfit = y - predicted
    if sigma is None:
        return misfit
    if sigma.shape in ((), y.shape):
        # A traced sigma cannot raise an error, so a bad one ends the run as "not finite".
        return misfit / jnp.where(sigma > 0, sigma, jnp.nan)
    whitened = jax.scipy.linalg.solve_triangular(
        sigma.astype(misfit.dtype), misfit.ravel(), lower=True
    )
    return whitened.reshape(y.shape)
