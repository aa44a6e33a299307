"""Kronecker factors: moving averages of `G Gᵀ` and `Gᵀ G`, decomposed now and then."""

import collections
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import real
from gradtx.arrays.numerics import nonzero, squared
from gradtx.arrays.placement import device_count, on_any_axes, shard
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers
from gradtx.linalg.vectors import matmul
from gradtx.matrix.batches import Group, joined
from gradtx.matrix.blocks import Batched, separated
from gradtx.matrix.products import Sides, adjoint, peaks
from gradtx.matrix.views import Side
from gradtx.settings import Leaves, Scalar


def map_by_size(decompose: Callable, matrices: dict, *others: dict) -> dict:
    """Map over trees of batched matrices, with one call for each size."""
    leaves, treedef = jax.tree.flatten(matrices)
    inputs = [leaves, *map(jax.tree.leaves, others)]
    results, sizes = {}, collections.defaultdict(list)
    for index, x in enumerate(leaves):
        sizes[x.shape[1], x.dtype].append(index)
    for members in sizes.values():
        near = leaves[members[0]]
        # Each device joins its own shares of the batches, so that no matrix travels.
        shares = [[_by_device(tree[i], device_count(near)) for i in members] for tree in inputs]
        batches = (shard(jax.lax.collapse(jnp.hstack(parts), 0, 2), near) for parts in shares)
        outputs = decompose(*batches)
        ends = np.cumsum([part.shape[1] for part in shares[0][:-1]], dtype=int)
        pieces = (jnp.split(_by_device(output, device_count(near)), ends, 1) for output in outputs)
        for index, *parts in zip(members, *pieces, strict=True):
            results[index] = tuple(jax.lax.collapse(p, 0, 2)[: len(leaves[index])] for p in parts)
    return jax.tree.unflatten(treedef, [results[i] for i in range(len(leaves))])


def _by_device(batch: jax.Array, devices: int) -> jax.Array:
    """A row of matrices for each device. Repeats fill the last rows."""
    if len(batch) % devices:
        batch = batch[jnp.arange(len(batch) + -len(batch) % devices) % len(batch)]
    return batch.reshape(devices, -1, *batch.shape[1:])


def observe(factors: dict, x: jax.Array, weight: Scalar, weights: Sides | None = None) -> dict:
    """Add a batch of gradients to the averages, each side's sum weighted along the other side.

    The averages are kept in units of a fading peak, squared, so that they stay in range.
    """
    old = factors["unit"]
    unit = jnp.maximum(old * jnp.sqrt(1 - weight), peaks(x)).astype(old.dtype)
    x, kept = x / nonzero(unit), squared(old / nonzero(unit))
    moments, weights = {}, weights or {}
    for side, other, y in ("left", "right", x), ("right", "left", adjoint(x)):
        if side in factors["moments"]:
            weighted = y * weights[other][:, None, :] if other in weights else y
            past = factors["moments"][side] * kept
            moments[side] = (past + weight * (matmul(weighted, adjoint(y)) - past)).astype(x.dtype)
    return factors | {"unit": unit, "moments": moments}


class Factored(Batched):
    """A rule with one set of factors for each group of blocks, and a matrix derived from each."""

    derived: ClassVar[str]
    cut = staticmethod(Side.large)

    def groups(self, layout: Layout) -> dict[str, Group]:
        has_factor = lambda group: any(side.factored for side in group.sides.values())
        return {name: x for name, x in super().groups(layout).items() if has_factor(x)}

    def block_state(self, group: Group, dtype: np.dtype) -> dict:
        sizes = {name: side.size for name, side in group.sides.items() if side.factored}
        eyes = {name: jnp.eye(size, dtype=dtype) for name, size in sizes.items()}
        return {
            "unit": jnp.zeros((1, 1), real(group.dtype)),
            "moments": jax.tree.map(jnp.zeros_like, eyes),
            self.derived: eyes,
        }

    def factors(self, inputs: Leaves, buffers: Buffers, layout: Layout) -> tuple[dict, dict]:
        """The groups, and each one's batch of factors."""
        groups, states = self.batches(inputs, buffers, layout)
        return groups, {name: on_any_axes(joined, parts) for name, parts in states.items()}

    def stored(self, factors: dict, groups: dict, buffers: Buffers, layout: Layout) -> dict:
        split = lambda factors: separated(factors, groups, layout)
        return buffers[self.name] | on_any_axes(split, factors)
