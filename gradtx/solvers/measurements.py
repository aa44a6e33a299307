"""The data of a curve fit as arrays, or an error that names the place of a fault."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.data import as_start, is_column, is_typed_array
from gradtx.settings import Tree


def checked_data(model: Callable, x: Tree, y: Any, params: Tree, sigma: Any) -> tuple:
    """`x`, `y` and `sigma`, with Cholesky's factor in place of a covariance matrix."""
    forms = [x]
    if hasattr(x, "columns"):  # A table is a matrix, unless the model looks up its columns.
        columns = {name: x[name] for name in x.columns if is_column(x[name])}
        forms = [x] * (len(columns) == len(x.columns)) + [columns]
    # A power of a year would overflow, so integers stay only if the model needs them as indices.
    forms = [each for form in map(_checked_inputs, forms) for each in _with_floats(form)]
    x = _first_that_traces(model, forms, params)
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
    return array if array.dtype.kind in "biufcmM" else value


def _checked_inputs(x: Tree) -> Tree:
    # One array for each variable stays a tuple, but a tuple of numbers is an array.
    is_array = lambda node: is_typed_array(node) and len(node) > 0
    named = lambda path, leaf: _finite("x" + jax.tree_util.keystr(path), _as_array(leaf))
    return jax.tree.map_with_path(named, x, is_leaf=is_array)


def _with_floats(x: Tree) -> list[Tree]:
    """`x` with floats for its integers if it has any, and then as it is."""
    is_integer = lambda leaf: getattr(getattr(leaf, "dtype", None), "kind", "") in ("i", "u")
    floats = jax.tree.map(lambda leaf: 1.0 * leaf if is_integer(leaf) else leaf, x)
    return [floats, x] if any(map(is_integer, jax.tree.leaves(x))) else [x]


def _first_that_traces(model: Callable, forms: list[Tree], params: Tree) -> Tree:
    for x in forms[:-1]:
        with contextlib.suppress(TypeError, IndexError, ValueError):
            jax.eval_shape(lambda params, x: model(x, params), as_start(params), x)
            return x
    return forms[-1]


def _refuse(name: str, is_bad: Any, fault: str) -> None:
    if np.any(is_bad):
        place = str(np.argwhere(is_bad)[0].tolist()) * bool(np.ndim(is_bad))
        others = f", and {np.sum(is_bad) - 1} more" * bool(np.sum(is_bad) > 1)
        raise ValueError(f"{name}{place}{others} {fault}")


def _finite(name: str, array: Any) -> Any:
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array | np.ndarray):
        return array
    if getattr(array.dtype, "kind", "") in ("m", "M"):
        raise TypeError(f"{name} holds dates or durations: give numbers, such as days")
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
