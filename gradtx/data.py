"""Turns parameters and data, as people type them, into arrays."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx.arrays.placement import rows_of
from gradtx.core.leaves import is_trainable
from gradtx.settings import Tree


def _list_shape(node: Any) -> tuple | None:
    if type(node) is not list:
        return () if isinstance(node, numbers.Number) else None
    shapes = set(map(_list_shape, node))
    return (len(node), *shapes.pop()) if len(shapes) == 1 and None not in shapes else None  # type: ignore[misc]


def is_number_list(node: Any) -> bool:
    """Whether `node` is an array as people type it, such as `[[0, 1], [2, 3]]`."""
    return bool(_list_shape(node))


def _on_device(tree: Tree) -> bool:
    return all(issubclass(kind, jax.Array) for kind in set(map(type, jax.tree.leaves(tree))))


def is_column(node: Any) -> bool:
    """Whether it is a pandas or Polars series of numbers."""
    return (
        hasattr(node, "to_numpy") and np.ndim(node) == 1 and np.asarray(node).dtype.kind in "biufc"
    )


def _as_array(x: Any) -> Any:
    x = np.asarray(x) if type(x) is list or is_column(x) else x
    if np.ma.is_masked(x):
        raise ValueError("the data have masked entries, which JAX would use: drop or fill them")
    x = x.data if isinstance(x, np.ma.MaskedArray) else x
    is_integer = type(x) is int or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu")
    if is_integer and np.size(x):
        # JAX would wrap a timestamp, say, round into 32 bits.
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(getattr(x, "dtype", int)))
        if np.min(x) < limits.min or np.max(x) > limits.max:
            return 1.0 * x
    return x


def as_arrays(tree: Tree) -> Tree:
    """Turn each list of numbers into an array, and integers too large for JAX into floats."""
    if _on_device(tree):
        return tree
    return jax.tree.map(_as_array, tree, is_leaf=lambda x: is_number_list(x) or hasattr(x, "init"))


def as_arguments(args: Any) -> tuple:
    """A solver's `args`, where anything but a tuple is a single one."""
    return as_arrays(args if type(args) is tuple else (args,))


def is_typed_array(node: Any) -> bool:
    if type(node) is tuple and all(isinstance(x, numbers.Number) for x in node):
        node = list(node)
    return is_number_list(node)


def as_start(params: Tree) -> Tree:
    """Numbers and lists of them become float arrays. So do integer arrays, if there is no other."""
    if isinstance(params, tuple) and hasattr(params, "params") and hasattr(params, "status"):
        raise TypeError("expected parameters, not the result of a run: pass result.params")
    if _on_device(params) and any(map(is_trainable, jax.tree.leaves(params))):
        return params

    def convert(node: Any) -> Any:
        if is_typed_array(node) or is_column(node) or type(node) is int:
            return 1.0 * np.asarray(node)
        if type(node) is dict:
            return {key: convert(value) for key, value in node.items()}
        if type(node) in (list, tuple):
            return type(node)(map(convert, node))
        return type(node)(*map(convert, node)) if hasattr(node, "_fields") else node

    params = convert(params)
    if not any(map(is_trainable, jax.tree.leaves(params))):
        is_integer = lambda x: hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer)
        params = jax.tree.map(lambda x: 1.0 * x if is_integer(x) else x, params)
    if not any(map(is_trainable, jax.tree.leaves(params))):
        raise ValueError(f"the start has no numbers to optimize: {params!r}")
    return params


def is_batched(leaf: Any) -> bool:
    return bool(getattr(leaf, "ndim", 0))


def count_examples(data: Tree) -> int:
    """The length of the first axis, which all the arrays in `data` must share."""
    lengths = {len(leaf) for leaf in jax.tree.leaves(data) if is_batched(leaf)}
    if len(lengths) > 1:
        leaves = jax.tree.leaves_with_path(data)
        named = {jax.tree_util.keystr(path): len(x) for path, x in leaves if is_batched(x)}
        raise ValueError(f"the data's arrays have unequal lengths: {named}")
    if not any(lengths):
        raise ValueError("there is no data: expected arrays with one row or more")
    return lengths.pop()


def take_rows(data: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda x: rows_of(x, index) if is_batched(x) else x, data)


def mean_over_batches(fn: Callable[[Tree], Tree], data: Tree, size: int | None) -> Tree:
    """`fn(data)`, for a function that is a mean over the examples, `size` of them at a time."""
    if size is None or size >= (count := count_examples(data)):
        return fn(data)
    whole, rest = divmod(count, size)

    def add(total: Tree, index: jax.Array) -> Tree:
        part = fn(take_rows(data, index))
        return jax.tree.map(lambda t, x: t + len(index) / count * x, total, part)

    total = optax.tree.zeros_like(jax.eval_shape(lambda: fn(take_rows(data, jnp.arange(size)))))
    total = jax.lax.fori_loop(0, whole, lambda i, t: add(t, i * size + jnp.arange(size)), total)
    return add(total, jnp.arange(count - rest, count)) if rest else total
