"""State that holds whole vectors, which a rule sees as lists and a checkpoint keeps by path."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import full_like
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.linalg.vectors import Space, Vector
from gradtx.settings import Tree


def zero_vector(layout: Layout) -> Vector:
    return [full_like(x) for x in Space(layout).point]


def _names(layout: Layout) -> list[str]:
    """One for each real array of a vector."""
    rows = zip(layout.paths, map(np.iscomplexobj, layout.trainable), strict=True)
    parts = lambda is_complex: ("/real", "/imag") if is_complex else ("",)
    return [path + part for path, is_complex in rows for part in parts(is_complex)]


def _checksum(layout: Layout) -> np.ndarray:
    return np.uint32(zlib.crc32(repr(sorted(_names(layout))).encode()))[...]


def as_lists(stored: dict, layout: Layout) -> dict | None:
    """The state with each vector as a list, or `None` if it is for other leaves."""
    names = _names(layout)
    if any(x.keys() != set(names) for x in stored.values() if isinstance(x, dict)):
        return None
    return {k: [x[name] for name in names] if isinstance(x, dict) else x for k, x in stored.items()}


def _by_path(state: dict, layout: Layout) -> dict:
    names = _names(layout)
    keyed = lambda x: dict(zip(names, x, strict=True)) if isinstance(x, list) else x
    return {key: keyed(x) for key, x in state.items()} | {"leaves": jnp.asarray(_checksum(layout))}


class Memory(Shared):
    """A dict of scalars and vectors. It is read with "same_leaves", which is false in the first
    update after leaves were added or dropped: products of whole vectors then no longer hold."""

    couples_leaves = True

    def create(self, layout: Layout) -> Tree:
        return _by_path(super().create(layout), layout)

    def read(self, stored: Tree, layout: Layout, key: str) -> Tree:
        if (state := as_lists(stored, layout)) is None:
            raise ValueError(f"the state's {key!r} is for other leaves: see restore_state")
        same_leaves = state.pop("leaves") == _checksum(layout)
        return state | {"same_leaves": same_leaves}

    def write(self, new: Tree, stored: Tree, layout: Layout, key: str, count: jax.Array) -> Tree:
        new = {name: x for name, x in new.items() if name != "same_leaves"}
        return super().write(_by_path(new, layout), stored, layout, key, count)

    def upgraded(self, stored: Tree, layout: Layout) -> Tree:
        """Format 1 kept lists, which Flax saves as dicts with numbers for keys."""
        if "leaves" in stored:
            return stored

        def as_list(x: Any) -> Any:
            return [x[str(at)] for at in range(len(x))] if isinstance(x, dict) else x

        return _by_path({key: as_list(x) for key, x in stored.items()}, layout)
