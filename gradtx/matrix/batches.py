"""Gathers blocks of equal shape into batches, and scatters them back to their leaves."""

import collections
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import wide
from gradtx.arrays.placement import shard
from gradtx.core.leaves import Layout
from gradtx.matrix.views import Choices, Cut, Side, View, views_of
from gradtx.settings import Leaves


class Group(NamedTuple):
    """Leaves whose blocks have one shape and dtype, and so share each batched operation."""

    members: list[tuple[int, View]]  # Positions in the list of trainable leaves.
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        count = sum(view.blocks[0] for _, view in self.members)
        return count, *self.members[0][1].as_wide.blocks[1:]

    @property
    def sides(self) -> dict[str, Side]:
        view = self.members[0][1].as_wide
        return {"left": view.rows, "right": view.columns}

    def in_batches(self, entries: int, devices: int) -> list["Group"]:
        """Smaller groups, in which each device has about so many entries, or one leaf."""
        length = devices * max(entries // math.prod(self.members[0][1].blocks), 1)
        starts = range(0, len(self.members), length)
        return [Group(self.members[i : i + length], self.dtype) for i in starts]

    def _on_shard_axis(self, blocks: jax.Array) -> jax.Array:
        axis = self.members[0][1].shard_axis(blocks)
        return blocks if axis is None else shard(blocks, blocks, axis)

    def gather(self, leaves: Leaves) -> jax.Array:
        blocks = jnp.concatenate([view.cut(leaves[at]) for at, view in self.members])
        return shard(self._on_shard_axis(blocks), blocks)

    def scatter(self, blocks: jax.Array, leaves: Leaves) -> None:
        blocks = self._on_shard_axis(shard(blocks, blocks))
        ends = np.cumsum([view.blocks[0] for _, view in self.members[:-1]], dtype=int)
        for (at, view), part in zip(self.members, jnp.split(blocks, ends), strict=True):
            leaves[at] = view.join(part, leaves[at]).astype(leaves[at].dtype)


def groups_of(layout: Layout, choices: Choices, cut: Cut) -> dict[str, Group]:
    """The matrices, under names that describe their blocks."""
    members = collections.defaultdict(list)
    for at, view in enumerate(views_of(layout, choices, cut)):
        if view:
            sizes = "x".join(
                f"{side.size}{'' if side.factored else 'u'}" for side in view.as_wide[1:]
            )
            members[sizes, wide(jnp.result_type(layout.trainable[at]))].append((at, view))
    return {f"{sizes}_{dtype}": Group(found, dtype) for (sizes, dtype), found in members.items()}
