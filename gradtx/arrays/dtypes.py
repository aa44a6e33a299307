"""The dtype in which an array is worked on and stored, and how a new one is placed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@functools.cache
def wide(dtype: Any) -> np.dtype:
    """The dtype in which a leaf of this dtype is worked on: float32 or wider."""
    return np.dtype(dtype) if np.dtype(dtype).itemsize >= 4 else np.dtype("float32")


def storage(working: Any, wanted: Any) -> np.dtype:
    """The dtype of a buffer: `wanted`, if given, made complex where `working` is."""
    if wanted is None:
        return np.dtype(working)
    return jnp.result_type(wanted, 1j if np.dtype(working).kind == "c" else 1.0)


def real(dtype: Any) -> np.dtype:
    return jnp.finfo(dtype).dtype


def is_narrow(leaf: Any) -> bool:
    return jnp.result_type(leaf).itemsize < 4


def cast(x: Any, dtype: Any) -> jax.Array:
    """`jnp.asarray(x, dtype)`, at no tracing cost when there is nothing to do."""
    if isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type:
        return x
    return jnp.asarray(x, dtype)


def strong(x: Any) -> jax.Array:
    """`x` as an array whose dtype does not give way to another's."""
    return cast(x, jnp.result_type(x))


def widen(leaf: Any) -> jax.Array:
    return cast(leaf, wide(jnp.result_type(leaf)))


def full_like(leaf: Any, value: Any = 0, dtype: Any = None) -> jax.Array:
    """A new strongly typed buffer, shaped and sharded as `leaf`."""
    buffer = jnp.full_like(leaf, value, dtype or wide(jnp.result_type(leaf)))
    if not isinstance(leaf, jax.core.Tracer):
        return buffer
    # Under jit, only a data dependence ties a constant to its parameter's placement. `shard_alike`
    # will not do: it puts all leaves of one shape in the same group.
    return buffer + 0 * jnp.isnan(leaf).astype(buffer.dtype)


def zero_stack(leaf: jax.Array, count: int, dtype: Any = None) -> jax.Array:
    """`count` zero buffers along a new leading axis, each sharded as `leaf`."""
    return full_like(jnp.broadcast_to(leaf, (count, *leaf.shape)), 0, dtype)
