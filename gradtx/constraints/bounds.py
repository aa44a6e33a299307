"""Checks bounds, and spreads them over the parameter tree."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.leaves import Layout
from gradtx.data import is_typed_array
from gradtx.linalg import vectors as v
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
    _refuse_pairs(bounds, layout)
    is_array = lambda node: (
        is_typed_array(node)
        or (
            type(node) in (list, tuple)
            and len(layout.leaves) == 1
            and layout.treedef.num_nodes == 1
        )
    )
    sides = []
    for side, missing in zip(bounds, (-np.inf, np.inf), strict=True):
        side = jax.tree.map(
            lambda x, missing=missing: _filled(x, missing) if is_array(x) else x,
            side,
            is_leaf=is_array,
        )
        sides.append(
            [missing if x is None else x for x in layout.broadcast(side, "a bound", partial=True)]
        )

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


def as_vectors(bounds: tuple[list, list] | None, space: v.Space) -> Any:
    """What `as_bounds` gave, with an entry for each of the parameters' own."""
    spread = lambda side: v.each(
        lambda x, b: jnp.broadcast_to(b, x.shape), space.layout.arrays, side
    )
    return bounds and tuple(space.split(spread(side)) for side in bounds)


def _refuse_pairs(bounds: Any, layout: Layout) -> None:
    """With two parameters in one array, two pairs of numbers can be read both ways."""
    is_pair = lambda x: type(x) in (tuple, list) and len(x) == 2 and all(map(_is_limit, x))
    if layout.shapes != [(2,)] or not all(map(is_pair, bounds)):
        return
    is_clear = type(bounds) is tuple and all(type(side) is list for side in bounds)
    could_be_pairs = all(None in pair or pair[0] < pair[1] for pair in bounds)
    if could_be_pairs and not is_clear:
        (a, b), (c, d) = bounds
        raise ValueError(
            f"bounds={bounds} can be read two ways. For SciPy's pair for each parameter, write "
            f"bounds={[a, c], [b, d]}. For (lower, upper), write bounds={[a, b], [c, d]}"
        )


def _is_limit(x: Any) -> bool:
    return x is None or isinstance(x, numbers.Real)


def admits_a_value(lower: Any, upper: Any) -> Any:
    return (lower <= upper) & (lower < np.inf) & (upper > -np.inf)


def _filled(side: Any, missing: float) -> Any:
    entries = np.array(side, object)
    return np.where(np.equal(entries, None), missing, entries).astype(float)  # type: ignore[call-overload]
