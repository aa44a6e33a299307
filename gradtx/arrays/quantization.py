"""One byte for each entry, on a logarithmic grid that each small block of entries has to itself.

The bits of a positive float32, read as an integer, rise with its logarithm, and are linear in its
value between two powers of two. A code counts steps of `2**shift` in those bits, up from the
block's smallest magnitude. So no entry is too small for its block. Rounding at random is unbiased.
A value that is on one grid is on every finer one, so one that does not change gathers no error.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.arrays.numerics import hash_bits, positions
from gradtx.arrays.placement import split_as

BLOCK = 32
_SHIFT_BITS = 5  # A grid is the bits of its lowest value, with the shift in the last five.
_INFINITY = np.uint32(0x7F800000)


def _block_shape(shape: tuple[int, ...]) -> list[int]:
    """The smallest equal blocks of at least `BLOCK` entries, taken along the last axes."""
    sizes: list[int] = []
    needed = BLOCK
    for length in reversed(shape):
        size = next((n for n in range(needed, length) if length % n == 0), length)
        sizes, needed = [size, *sizes], -(-needed // size)
    return sizes


def _tiling(shape: tuple[int, ...]) -> list[int]:
    """Every axis split in two: the blocks, and the entries within one."""
    pairs = zip(shape, _block_shape(shape), strict=True)
    return [n for length, size in pairs for n in (length // size, size)]


def _lowest_and_shift(grids: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry. The codes themselves keep their shape, and so can change in place."""

    def spread(grids: jax.Array) -> jax.Array:
        tiled = lax.broadcast_in_dim(grids, _tiling(like.shape), range(0, 2 * like.ndim, 2))
        return tiled.reshape(like.shape)

    grids = split_as(like, like.shape, spread)(grids)
    shift = grids % 2**_SHIFT_BITS
    return grids - shift, shift


def _magnitude_bits(x: jax.Array) -> jax.Array:
    size = abs(lax.stop_gradient(x).astype(jnp.float32))
    return jnp.minimum(lax.bitcast_convert_type(size, jnp.uint32), _INFINITY)


def _top_code(signed: bool) -> int:
    return 127 if signed else 255


@jax.jit(static_argnames="signed")
def grids_for(x: jax.Array, signed: bool) -> jax.Array:
    """For each block, the finest grid that spans its magnitudes, as one uint32."""

    def fit(x: jax.Array) -> jax.Array:
        bits = _magnitude_bits(x).reshape(_tiling(x.shape))
        ends = lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1]))
        within = tuple(range(1, bits.ndim, 2))
        # Less one, a zero wraps round and so is never the smallest.
        below, top = lax.reduce((bits - 1, bits), (_INFINITY, np.uint32(0)), ends, within)
        bottom = jnp.minimum(below + 1, top)
        # This shift leaves room to round each end outward. One less may do too.
        shift = 32 - lax.clz((top - bottom) // (_top_code(signed) - 3))
        shift = jnp.maximum(shift, _SHIFT_BITS + 1) - 1
        steps = ((top + (1 << shift) - 1) >> shift) - (bottom >> shift)
        shift += steps >= _top_code(signed)
        return bottom >> shift << shift | shift

    return split_as(x, _tiling(x.shape)[::2], fit)(x)


@jax.jit(static_argnames="signed")
def encode(x: jax.Array, grids: jax.Array, seed: jax.Array, signed: bool) -> jax.Array:
    bits, (lowest, shift) = _magnitude_bits(x), _lowest_and_shift(grids, x)
    noise = hash_bits(positions(x.shape), seed) >> (32 - shift)
    # A finite value never rounds up to infinity, and an infinite one never down.
    finite, infinite = jnp.minimum(bits + noise, _INFINITY - 1), bits + (1 << shift) - 1
    above = jnp.maximum(jnp.where(bits < _INFINITY, finite, infinite), lowest) - lowest
    codes = jnp.where(bits == 0, 0, jnp.minimum((above >> shift) + 1, _top_code(signed)))
    if signed:
        return jnp.where(x < 0, -codes.astype(jnp.int8), codes.astype(jnp.int8))
    return codes.astype(jnp.uint8)


@jax.jit
def decode(codes: jax.Array, grids: jax.Array) -> jax.Array:
    """The float32 values. What was NaN comes back infinite."""
    lowest, shift = _lowest_and_shift(grids, codes)
    steps = abs(codes.astype(jnp.int32)).astype(jnp.uint32)
    bits = jnp.where(steps == 0, 0, lowest + ((steps - 1) << shift))
    size = lax.bitcast_convert_type(jnp.minimum(bits, _INFINITY), jnp.float32)
    return jnp.where(codes < 0, -size, size)
