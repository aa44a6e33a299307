"""Kronecker factors: moving averages of `G Gᵀ` and `Gᵀ G`, decomposed now and then."""

import collections
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import real, storage, widen
from gradtx.arrays.numerics import squared
from gradtx.arrays.placement import device_count, shard
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.linalg.vectors import matmul, nonzero
from gradtx.matrix.views import Choices, Group, groups_of
from gradtx.settings import Scalar, Tree

type Sides = dict[str, jax.Array]  # A batch of matrices under "left", under "right", or under both.


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def transform(x: jax.Array, by: Sides) -> jax.Array:
    """`leftᵀ x right`."""
    x = matmul(adjoint(by["left"]), x) if "left" in by else x
    return matmul(x, by["right"]) if "right" in by else x


def diagonal(x: jax.Array) -> jax.Array:
    # A strided slice, because a gather does not fuse.
    count, n, _ = x.shape
    return jax.lax.slice(x.real.reshape(count, n * n), (0, 0), (count, n * n), (1, n + 1))


def peaks(x: jax.Array) -> jax.Array:
    """Each matrix's largest magnitude, as a unit that cancels out and so needs no derivative."""
    return abs(jax.lax.stop_gradient(x)).max(axis=(1, 2), keepdims=True)


def if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
    """Each matrix of `new`, or of `old` where a decomposition failed."""
    return jnp.where(jnp.isfinite(new).all(axis=(-2, -1), keepdims=True), new, old)


def if_due(refresh: Callable, due: jax.Array, state: Tree) -> Tree:
    """`refresh(state)`, or `state`."""
    if isinstance(due, jax.core.Tracer):
        return _if_due(refresh, due, state)
    return refresh(state) if due else state


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _if_due(refresh: Callable, due: jax.Array, state: Tree) -> Tree:
    # `lax.cond` would copy the state, and under `vmap` always refresh.
    once = lambda carry: (jnp.array(False), refresh(carry[1]))
    return jax.lax.while_loop(lambda carry: carry[0], once, (due, state))[1]


@_if_due.defjvp
def _if_due_jvp(refresh: Callable, primals: tuple, tangents: tuple) -> tuple:
    # Such a loop has no reverse mode.
    either = lambda state: jax.lax.cond(primals[0], refresh, lambda same: same, state)
    return jax.jvp(either, primals[1:], tangents[1:])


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


class _Factors(Shared):
    def write(self, new: Tree, *args: Any) -> Tree:  # type: ignore[override]
        """Store them as they were at the start: in their own dtype, split over the devices."""
        place = lambda path, x, near: x if path[-1].key == "unit" else shard(x, near)
        return jax.tree.map_with_path(place, super().write(new, *args), new)


class Factored(Rule):
    """A rule with one set of factors for each group of blocks, and a matrix derived from each."""

    every: int
    choices: Choices

    name: ClassVar[str]
    derived: ClassVar[str]

    def buffers(self, layout: Layout) -> Declared:
        def for_group(group: Group, dtype: Any) -> dict:
            count, leaf = group.shape[0], layout.trainable[group.members[0][0]]
            dtype = storage(group.dtype, dtype)
            eye = lambda n: shard(jnp.tile(jnp.eye(n, dtype=dtype), (count, 1, 1)), leaf)
            return {
                "unit": jnp.zeros((count, 1, 1), real(group.dtype)),
                "moments": {side: 0 * eye(n) for side, n in group.sides.items()},
                self.derived: {side: eye(n) for side, n in group.sides.items()},
            }

        def start(dtype: Any) -> dict:
            return {
                k: for_group(group, dtype) for k, group in groups_of(layout, self.choices).items()
            }

        clock = Shared(lambda _: jnp.zeros((), jnp.int32))
        return {self.name: _Factors(start, "mean"), "refresh_in": clock}

    def factors(self, buffers: Buffers, context: Context) -> tuple[dict, dict[str, Group]]:
        """The factors in their working dtype, and their groups."""
        groups = groups_of(context.layout, self.choices)
        saved = {name: len(factors["unit"]) for name, factors in buffers[self.name].items()}
        if saved != (needed := {name: group.shape[0] for name, group in groups.items()}):
            raise ValueError(
                f"the state has factors for blocks {saved}, but the gradients need {needed}"
            )
        return jax.tree.map(widen, buffers[self.name]), groups

    def clock(self, buffers: Buffers, context: Context) -> tuple[jax.Array, jax.Array]:
        """Whether the factors are due to be decomposed, and the steps until they next are."""
        due = buffers["refresh_in"] <= 0
        # The factors change fastest at the start.
        interval = jnp.minimum(1 + context.count // 8, self.every).astype(jnp.int32)
        return due, jnp.where(due, interval, buffers["refresh_in"]) - 1
