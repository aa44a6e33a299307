"""Sharding, on meshes with Auto or Explicit axes. On one device nothing here does anything."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from gradtx.settings import Tree


def _typed(x: Any) -> NamedSharding:
    return jax.typeof(x).sharding


def is_split(x: Any) -> bool:
    """Whether the array's type says that it is sharded, as it does only on Explicit axes."""
    return any(_typed(x).spec)


def replicated(x: jax.Array) -> jax.Array:
    """`x` on every device, for an operation that Explicit axes would otherwise refuse."""
    return jax.sharding.reshard(x, _typed(x).update(spec=PartitionSpec())) if is_split(x) else x


def split_like(x: jax.Array, like: jax.Array) -> jax.Array:
    return jax.sharding.reshard(x, _typed(like)) if is_split(like) else x


@jax.jit(inline=True)  # Indexing is slow to trace.
def rows_of(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]`, for indices known to be in range. Sharded as `x` is, if it divides evenly."""
    sharding = None
    if is_split(x):
        even = len(index) % _typed(x).mesh.size == 0
        sharding = _typed(x) if even else _typed(x).update(spec=PartitionSpec())
    return x.at[index].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding
    )


def with_auto_axes(fn: Callable, *trees: Tree) -> Tree:
    """`fn(*trees)`, which returns new values for `trees`, with the compiler placing its work."""
    if not any(map(is_split, jax.tree.leaves(trees))):
        return fn(*trees)
    return jax.sharding.auto_axes(fn, out_sharding=jax.tree.map(_typed, trees))(*trees)


def _mesh_of(x: Any) -> tuple[Any, tuple[str, ...]]:
    """The array's mesh, and those of its axes that a `shard_map` has not taken."""
    is_placed = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    mesh = getattr(x.sharding, "mesh", _typed(x).mesh) if is_placed else _typed(x).mesh
    axes = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return mesh, tuple(name for name, kind in axes if kind != AxisType.Manual)


def device_count(x: Any) -> int:
    mesh, axes = _mesh_of(x)
    return math.prod(mesh.shape[name] for name in axes)


def shard(x: jax.Array, near: Any, only: int | None = None) -> jax.Array:
    """Shard `x` over the mesh of `near`: on axis 0 if that divides, or else on the last that does.

    `only` names the one axis of `x` to consider.
    """
    if device_count(near) == 1:
        return x
    mesh = _mesh_of(near)[0]
    place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return place(x, NamedSharding(mesh, _spec(x.shape, near, only)))


def _spec(shape: tuple[int, ...], near: Any, only: int | None = None) -> PartitionSpec:
    mesh, axes = _mesh_of(near)
    left, spec = list(shape), [() for _ in shape]
    candidates = [0, *range(len(shape) - 1, 0, -1)] if only is None else [only]
    for name in axes:
        if fits := [i for i in candidates if left[i] % mesh.shape[name] == 0]:
            left[fits[0]] //= mesh.shape[name]
            spec[fits[0]] += (name,)  # type: ignore[assignment]
    return PartitionSpec(*(names or None for names in spec))


def split_as(leaf: jax.Array, shape: Sequence[int], fn: Callable) -> Callable:
    """`fn`, whose result has this `shape`, split as `leaf` is on each axis where that divides."""
    if not is_split(leaf):
        return fn
    sharding = _typed(leaf)
    shares = np.divide(leaf.shape, sharding.shard_shape(leaf.shape))
    rows = zip(sharding.spec, shape, shares, strict=True)
    spec = PartitionSpec(*(None if length % share else axes for axes, length, share in rows))
    return jax.sharding.auto_axes(fn, out_sharding=sharding.update(spec=spec))


def on_any_axes(fn: Callable, tree: Tree) -> Tree:
    """`fn(tree)`, with the compiler placing its work and each result placed by `shard`."""
    near = next(filter(is_split, jax.tree.leaves(tree)), None)
    if near is None:
        return fn(tree)
    placed = lambda x: _typed(near).update(spec=_spec(x.shape, near))
    shapes = jax.eval_shape(
        fn, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
    )
    return jax.sharding.auto_axes(fn, out_sharding=jax.tree.map(placed, shapes))(tree)
