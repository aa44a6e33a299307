"""Turns a start and bounds, as people type them, into arrays."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.calling import is_number_list
from gradtx.core.leaves import Layout, is_trainable
from gradtx.core.settings import Tree
from gradtx.linalg.vectors import Vector


def _is_typed_array(node: Any) -> bool:
    if type(node) is tuple and all(isinstance(x, numbers.Number) for x in node):
        node = list(node)
    return is_number_list(node)


def as_start(params: Tree) -> Tree:
    """Numbers and lists of numbers become float arrays. So do integer arrays, if there is no other."""
    if isinstance(params, jax.Array) and is_trainable(params):
        return params

    def convert(node: Any) -> Any:
        if _is_typed_array(node) or type(node) is int:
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


def as_bounds(bounds: Any, params: Tree) -> tuple[Vector, Vector] | None:
    """A lower and an upper array for each trainable leaf. Refuses bad bounds that are not traced."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            "bounds must be a pair (lower, upper), each a scalar or a tree like params"
        )
    layout = Layout(params)
    is_array = lambda node: (
        _is_typed_array(node)
        or (type(node) is list and len(layout.leaves) == 1 and layout.treedef.num_nodes == 1)
    )
    sides = []
    for side, missing in zip(bounds, (-np.inf, np.inf), strict=True):
        side = jax.tree.map(
            lambda x: np.asarray(x, float) if is_array(x) else x, side, is_leaf=is_array
        )
        sides.append([missing if x is None else x for x in layout.broadcast(side, "a bound")])

    for index, lower, upper in zip(layout.active, *sides, strict=True):
        leaf, name = layout.leaves[index], lambda index=index: layout.name(index)
        if np.iscomplexobj(leaf):
            raise TypeError(f"{name()} is complex, so it cannot have bounds")
        for bound in lower, upper:
            if np.shape(bound) not in (np.shape(leaf)[i:] for i in range(np.ndim(leaf) + 1)):
                raise ValueError(
                    f"{name()} has shape {np.shape(leaf)}, but its bound {np.shape(bound)}"
                )
        if not any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper)):
            if not np.all(admits_a_value(np.asarray(lower), np.asarray(upper))):
                raise ValueError(f"the bounds of {name()} are crossed or NaN: {lower} to {upper}")
    return sides[0], sides[1]


def admits_a_value(lower: Any, upper: Any) -> Any:
    return (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
