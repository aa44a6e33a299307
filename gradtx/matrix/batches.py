"""Gathers blocks of equal shape into batches, and scatters them back to their leaves."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import wide
from gradtx.arrays.placement import device_count, shard
from gradtx.core.leaves import Layout
from gradtx.matrix.views import Choices, Cut, Side, View, views_of
from gradtx.settings import Leaves, Tree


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

    def with_state(self, entries: int, near: jax.Array) -> list["Group"]:
        """Smaller groups, whose states are worth joining: a device has at most so many entries."""
        devices, batches, room = device_count(near), [], 0
        for at, view in self.members:
            size = math.prod(view.blocks) // devices
            # Blocks that are spread over all devices already would have to travel.
            is_spread = devices > 1 and view.blocks[0] % devices == 0
            if size >= room or is_spread:
                batches.append(Group([], self.dtype))
                room = 0 if is_spread else entries
            batches[-1].members.append((at, view))
            room -= size
        return batches

    def split(self, batch: Tree) -> list[Tree]:
        """Each leaf's share of a tree of batches."""
        ends = np.cumsum([view.blocks[0] for _, view in self.members[:-1]], dtype=int)
        treedef: Any
        leaves, treedef = jax.tree.flatten(batch)
        parts = [jnp.split(x, ends) for x in leaves]
        return [treedef.unflatten(x[i] for x in parts) for i in range(len(self.members))]

    def _on_shard_axis(self, blocks: jax.Array) -> jax.Array:
        axis = self.members[0][1].shard_axis(blocks)
        return blocks if axis is None else shard(blocks, blocks, axis)

    def gather(self, leaves: Leaves) -> jax.Array:
        blocks = jnp.concatenate([view.cut(leaves[at]) for at, view in self.members])
        return shard(self._on_shard_axis(blocks), blocks)

    def scatter(self, blocks: jax.Array, leaves: Leaves) -> None:
        blocks = self._on_shard_axis(shard(blocks, blocks))
        for (at, view), part in zip(self.members, self.split(blocks), strict=True):
            leaves[at] = view.join(part, leaves[at]).astype(leaves[at].dtype)


def joined(states: list[Tree]) -> Tree:
    """One tree of batches, from each leaf's."""
    return jax.tree.map(lambda *parts: shard(jnp.concatenate(parts), parts[0]), *states)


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
