"""The data of a curve fit as arrays, or an error that names the place of a fault."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.data import as_start, is_typed_array
from gradtx.settings import Tree


def checked_data(model: Callable, x: Tree, y: Any, params: Tree, sigma: Any) -> tuple:
    """`x`, `y` and `sigma`, with Cholesky's factor in place of a covariance matrix."""
    # One array for each variable stays a tuple, but a tuple of numbers is an array.
    is_array = lambda node: is_typed_array(node) and len(node) > 0
    named = lambda path, leaf: _finite("x" + jax.tree_util.keystr(path), _as_array(leaf))
    x = _without_integers(model, jax.tree.map_with_path(named, x, is_leaf=is_array), params)
    y = _finite("y", _as_array(y))
    if not getattr(y, "size", 0):
        raise ValueError(f"y must be an array with one number or more, not {y!r}")
    return x, 1.0 * y, None if sigma is None else _checked_sigma(_as_array(sigma), y.shape)


def _as_array(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | str | int | float):
        return value
    if any(isinstance(entry, jax.Array) for entry in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    return array if array.dtype.kind in "biufc" else value


def _without_integers(model: Callable, x: Tree, params: Tree) -> Tree:
    """A power of a year would overflow. They stay only if the model needs them, as indices."""
    is_integer = lambda leaf: hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.integer)
    if not any(map(is_integer, jax.tree.leaves(x))):
        return x
    floats = jax.tree.map(lambda leaf: 1.0 * leaf if is_integer(leaf) else leaf, x)
    try:
        jax.eval_shape(lambda params, x: model(x, params), as_start(params), floats)
    except (TypeError, IndexError, ValueError):
        return x
    return floats


def _refuse(name: str, is_bad: Any, fault: str) -> None:
    if np.any(is_bad):
        place = str(np.argwhere(is_bad)[0].tolist()) * bool(np.ndim(is_bad))
        others = f", and {np.sum(is_bad) - 1} more" * bool(np.sum(is_bad) > 1)
        raise ValueError(f"{name}{place}{others} {fault}")


def _finite(name: str, array: Any) -> Any:
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array | np.ndarray):
        return array
    _refuse(name, np.ma.getmask(array), "is masked: drop those points")
    if jnp.issubdtype(array.dtype, jnp.inexact):
        _refuse(name, ~np.isfinite(np.asarray(array)), "is NaN or infinite: drop those points")
    return array.data if isinstance(array, np.ma.MaskedArray) else array


def _checked_sigma(sigma: Any, shape: tuple[int, ...]) -> Any:
    is_traced, square = isinstance(sigma, jax.core.Tracer), (int(np.prod(shape)),) * 2
    if np.shape(sigma) not in ((), shape, square):
        raise ValueError(
            f"sigma has shape {np.shape(sigma)}, but y needs {shape}, or {square} for a covariance"
        )
    if np.shape(sigma) in ((), shape):
        if not is_traced:
            _refuse("sigma", np.ma.getmask(sigma), "is masked: drop those points")
            _refuse("sigma", ~(np.asarray(sigma) > 0), "is not positive")
        return sigma
    if is_traced:
        return jnp.linalg.cholesky(sigma)
    matrix = np.asarray(_finite("sigma", sigma))
    _refuse("sigma", np.diag(np.diag(matrix) <= 0), "is not positive")
    deviations = np.sqrt(np.diag(matrix))
    is_uneven = np.tril(abs(matrix - matrix.T) > 1e-4 * np.outer(deviations, deviations))
    _refuse("sigma", is_uneven, "differs from its mirror image, but a covariance is symmetric")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ValueError("sigma is not positive definite, as a covariance must be") from None
