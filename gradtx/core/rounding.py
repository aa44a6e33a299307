"""Keeps small steps on bfloat16 and float16 parameters from being rounded away."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast
from gradtx.arrays.quantization import decode
from gradtx.core.buffers import Buffer, Quantized
from gradtx.core.leaves import Layout
from gradtx.settings import Leaves, Tree


class Remainder:
    """What rounding has held back of each narrow leaf's steps, in 16 bits or in 8."""

    def __init__(self, stored: Tree, layout: Layout) -> None:
        self.buffer = self.declared(Quantized.holds(stored))
        held = layout.flatten(self.buffer.mirror(stored), "the state's 'remainder'")
        self.positions = [at for at, index in enumerate(layout.active) if held[index] is not None]
        self.stored, self.layout = stored, layout.subset(self.positions)

    @staticmethod
    def declared(in_8bit: bool) -> Buffer:
        # Its own rounding is at random, and so adds up to nothing.
        return Quantized() if in_8bit else Buffer(dtype="bfloat16")

    @staticmethod
    def values(stored: Tree) -> Tree:
        """As a tree of floats that mirrors the parameters."""
        if not Quantized.holds(stored):
            return stored
        codes, grids = Layout(stored["codes"]), stored["grids"]
        codes.active = [index for index, x in enumerate(codes.leaves) if x is not None]
        unboxed = (jax.tree.leaves(grids[path])[0] for path in codes.paths)
        return codes.place(list(map(decode, codes.trainable, unboxed)))

    def added_to(self, leaves: Leaves) -> Leaves:
        leaves, held = list(leaves), self.buffer.read(self.stored, self.layout, "remainder")
        for at, remainder in zip(self.positions, held, strict=True):
            leaves[at] += remainder
        return leaves

    def carry(self, steps: Leaves, count: jax.Array) -> tuple[Leaves, Tree]:
        """What each leaf can absorb of its step, and the rest, to add to its next one."""
        steps, rests = self.added_to(steps), []
        for at, leaf, wide in zip(
            self.positions, self.layout.trainable, self.layout.arrays, strict=True
        ):
            steps[at], rest = _split(steps[at], wide, leaf.dtype)
            rests.append(rest)
        return steps, self.buffer.write(rests, self.stored, self.layout, "remainder", count)


@jax.jit(static_argnums=2)
def _split(wanted: jax.Array, param: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    # The update has the leaf's own dtype, so that a bare `param + update` keeps that dtype.
    update = round_to(round_to(param + wanted, dtype) - param, dtype)
    moved = round_to(param + update, dtype) - param
    return cast(update, dtype), wanted - moved


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """Round to the values of `dtype`. A cast there and back would be optimized away."""
    narrow, working = jnp.finfo(dtype), jnp.finfo(x.dtype)
    rounded = jax.lax.reduce_precision(x, working.nexp, narrow.nmant)
    if narrow.nexp == working.nexp:
        return rounded
    spacing = float(narrow.smallest_subnormal)
    return jnp.where(abs(x) < float(narrow.tiny), jnp.round(x / spacing) * spacing, rounded)
