"""Checks bounds, and spreads them over the parameter tree."""

from typing import Any

import jax
import numpy as np

from gradtx.core.leaves import Layout
from gradtx.data import is_typed_array
from gradtx.settings import Tree


def as_bounds(bounds: Any, params: Tree) -> tuple[list, list] | None:
    """A lower and an upper array for each trainable leaf. Refuses bad untraced bounds."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            "bounds must be a pair (lower, upper), each a scalar or a tree like params"
        )
    layout = Layout(params)
    if type(bounds) is list and type(params) is not tuple and set(map(type, bounds)) == {tuple}:
        raise ValueError(
            f"bounds={bounds} could be SciPy's pair for each parameter, but gradtx takes "
            "(lower, upper): write them as a tuple of two lists"
        )
    is_array = lambda node: (
        is_typed_array(node)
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
        traced = any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper))
        if not traced and not np.all(admits_a_value(np.asarray(lower), np.asarray(upper))):
            raise ValueError(f"the bounds of {name()} are crossed or NaN: {lower} to {upper}")
    return sides[0], sides[1]


def admits_a_value(lower: Any, upper: Any) -> Any:
    return (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
