"""The state that a rule can declare, and how each kind is made, read and stored."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast, full_like, real, storage, wide, widen
from gradtx.arrays.numerics import hash_bits, round_at_random
from gradtx.arrays.quantization import decode, encode, grids_for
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

    def stored_in(self, storage: str) -> "Buffer":
        if storage == "8bit" and self.axes is None:
            return Quantized(self.kind, self.start)
        return dataclasses.replace(self, dtype="bfloat16" if storage == "8bit" else storage)

    def mirror(self, stored: Tree) -> Tree:
        """The part of the state that has the parameters' structure."""
        return stored

    def joined(self, stored: Tree, others: Tree, layout: Layout) -> Tree:
        """The layout's own leaves from `stored`, and the rest from `others`."""
        if self.axes is None:
            return layout.place(layout.pick(stored, "a group"), layout.flatten(others, "a group"))
        return others | {path: stored[path] for path in layout.paths}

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


class Quantized(Buffer):
    """Stored as 8-bit `codes` that mirror the parameters, and their `grids` by path."""

    @staticmethod
    def holds(stored: Tree) -> bool:
        return isinstance(stored, dict) and stored.keys() == {"codes", "grids"}

    def mirror(self, stored: Tree) -> Tree:
        return stored["codes"]

    def joined(self, stored: Tree, others: Tree, layout: Layout) -> Tree:
        grids = others["grids"] | {path: stored["grids"][path] for path in layout.paths}
        return {"codes": super().joined(stored["codes"], others["codes"], layout), "grids": grids}

    def create(self, layout: Layout) -> Tree:
        values = layout.pick(super().create(layout), "a new buffer")
        blank = {"codes": layout.place([None] * len(values)), "grids": {}}
        return self.write(values, blank, layout, "", 0)

    def read(self, stored: Tree, layout: Layout, key: str) -> Leaves:
        if not self.holds(stored):
            raise ValueError(f"the state's {key!r} is not in 8 bits: convert it with restore_state")

        def decoded(codes: jax.Array, path: str, leaf: Any) -> jax.Array:
            if (grids := stored["grids"][path]) is None:
                return codes
            return cast(decode(codes, grids), real(wide(jnp.result_type(leaf))))

        codes = layout.pick(stored["codes"], f"the state's {key!r}")
        return list(map(decoded, codes, layout.paths, layout.trainable))

    def write(
        self, new: Leaves, stored: Tree, layout: Layout, key: str, count: Any, twin: Any = None
    ) -> Tree:
        """The grids are fitted to `twin`, if given: the same values, computed apart."""
        codes, grids, signed = [], dict(stored["grids"]), self.kind == "mean"
        for index, path, x, same in zip(layout.active, layout.paths, new, twin or new, strict=True):
            x = layout.conform(index, x, f"the new {key!r}")
            if jnp.iscomplexobj(x):  # It stays as it is.
                grids[path] = None
            else:
                grids[path] = grids_for(same, signed)
                seed = hash_bits(count, zlib.crc32(f"{key}{path}".encode()))
                # Later stages must read what is stored. To compute it again would cost a copy.
                pair = encode(x, grids[path], seed, signed), grids[path]
                x, grids[path] = jax.lax.optimization_barrier(pair)
            codes.append(x)
        return {"codes": layout.place(codes, layout.flatten(stored["codes"], key)), "grids": grids}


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

    couples_leaves = False  # If so, no part of it is of use once the model has changed.

    def stored_in(self, storage: str) -> "Shared":
        # Eight bits would spoil an orthogonal basis or a curvature pair.
        return dataclasses.replace(self, dtype="bfloat16" if storage == "8bit" else storage)

    def upgraded(self, stored: Tree, layout: Layout) -> Tree:
        """What an earlier format stored, in today's form."""
        return stored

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
