"""The state that a rule can declare, and how each kind is made, read and stored."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast, full_like, real, storage, wide, widen
from gradtx.arrays.numerics import hash_bits, round_at_random
from gradtx.core.leaves import Layout
from gradtx.settings import Leaves, Scalar, Tree


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One array for each leaf, which a rule sees as a list of float32 or wider arrays.

    Attributes:
        kind: a "mean" is linear in the inputs, and a "magnitude" is real and not negative. Both may
            be stored in bfloat16, and turn with an eigenbasis. An "exact" buffer does neither.
        start: a number, or "params" for a copy of the parameters.
        axes: for each leaf, the axes along which the buffer has length 1, or `None` for no buffer
            at that leaf. By default it has the shape of every leaf.
        dtype: how it is stored. By default in the parameter's dtype, or float32 if that is wider.

    >>> row_sums = lambda layout: gradtx.extend.Buffer(axes=[(-1,) for _ in layout.shapes])
    """

    kind: Literal["mean", "magnitude", "exact"] = "mean"
    start: Scalar | Literal["params"] = 0.0
    axes: Sequence[tuple[int, ...] | None] | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        if self.kind not in ("mean", "magnitude", "exact"):
            raise ValueError(f'kind must be "mean", "magnitude" or "exact", not {self.kind!r}')

    def create(self, layout: Layout) -> Tree:
        def create_one(leaf: jax.Array, axes: tuple | None) -> jax.Array | None:
            if axes is None:
                return None
            dtype = wide(jnp.result_type(leaf))
            dtype = storage(real(dtype) if self.kind == "magnitude" else dtype, self.dtype)
            if isinstance(self.start, str):
                return jnp.array(leaf, dtype)
            return full_like(
                jnp.sum(leaf, axes, keepdims=True) if axes else leaf, self.start, dtype
            )

        arrays = map(create_one, layout.trainable, self.axes or [()] * len(layout.active))
        # Flax copies a parameter's sharding onto all that mirrors it, which a reduced axis cannot
        # take.
        return layout.place(list(arrays)) if self.axes is None else layout.by_path(arrays)

    def read(self, stored: Tree, layout: Layout, key: str) -> Leaves:
        if self.axes is None:
            return [widen(x) for x in layout.pick(stored, f"the state's {key!r}")]
        if missing := set(layout.paths) - stored.keys():
            raise ValueError(f"the state's {key!r} has nothing for {sorted(missing)}")
        return jax.tree.map(widen, [stored[path] for path in layout.paths])

    def write(self, new: Leaves, stored: Tree, layout: Layout, key: str, count: jax.Array) -> Tree:
        old = layout.pick(stored, key) if self.axes is None else map(stored.get, layout.paths)
        rows = zip(new, old, layout.active, strict=True)
        new = [x if x is None else _stored_as(x, like, key, at, count) for x, like, at in rows]
        if self.axes is None:
            return layout.place(new, layout.flatten(stored, key))
        return stored | layout.by_path(new)


@dataclasses.dataclass(frozen=True)
class Shared:
    """One value for the whole tree, which a rule sees as it is stored.

    Attributes:
        start: a number, or a function that makes any tree of arrays. It is given `dtype`.
        kind: "exact", or "mean" if the function can make its large arrays in a narrower `dtype`.
        dtype: `None`, or "bfloat16" if that is wanted.
        counts_skips: keep the new value even when the update is not accepted.

    >>> distance = gradtx.extend.Shared(1e-6)
    """

    start: Scalar | Callable[[Any], Tree] = 0.0
    kind: Literal["mean", "exact"] = "exact"
    dtype: Any = None
    counts_skips: bool = False

    def create(self, layout: Layout) -> Tree:
        return (
            self.start(self.dtype) if callable(self.start) else jnp.array(self.start, layout.dtype)
        )

    def read(self, stored: Tree, layout: Layout, key: str) -> Tree:
        return stored

    def write(self, new: Tree, stored: Tree, layout: Layout, key: str, count: jax.Array) -> Tree:
        store = lambda path, x, like: _stored_as(x, like, key, jax.tree_util.keystr(path), count)
        return jax.tree.map_with_path(store, new, stored)


def _stored_as(x: jax.Array, like: jax.Array, key: str, where: Any, count: jax.Array) -> jax.Array:
    """`x` in the dtype of `like`. bfloat16 rounds at random, so that small changes add up."""
    if jnp.shape(x) != jnp.shape(like):
        raise ValueError(f"the state's {key!r} has shape {jnp.shape(like)}, not {jnp.shape(x)}")
    dtype = jnp.result_type(like)
    if dtype == jnp.bfloat16 != jnp.result_type(x):
        x = round_at_random(x, hash_bits(count, zlib.crc32(f"{key}{where}".encode())))
    return cast(x, dtype)
