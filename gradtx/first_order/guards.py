"""Stages that protect a run from bad gradients."""

import jax
import jax.numpy as jnp
import optax

from gradtx.arrays.numerics import all_finite, scaled_norm
from gradtx.core.algebra import Identity, in_sequence
from gradtx.core.buffers import Shared
from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout, map_leaves
from gradtx.core.rule import Buffers, Context, Declared, Part, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.first_order.scaling import growth
from gradtx.settings import Leaves, Limit, Scalar


class Clip(Rule):
    max_norm: Scalar

    rate_factor = 1.0

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        size, scale, inverse = scaled_norm(inputs)
        within = size * scale <= self.max_norm
        # Two factors, because their product, or the norm itself, may be out of range.
        first = jnp.where(within, 1, inverse)
        second = jnp.where(within, 1, self.max_norm) / jnp.where(within, 1, size)
        return map_leaves(lambda x, a, b: x * a * b, [inputs], [first, second]), {}

    def gain(self, gain: Gain, done: Part) -> Gain:
        return gain.times(growth(done.inputs, done.outputs))


@recipe
def clip_by_global_norm(max_norm: Limit) -> Rule:
    """Shrink the whole tree, if need be, to a Euclidean norm of `max_norm`. No state.

    >>> tx = gradtx.clip_by_global_norm(1.0)
    >>> print(tx.update(jnp.array([3e20, 4e20]), tx.init(jnp.zeros(2)))[0].round(5))
    [0.59999996 0.79999995]
    """
    return Clip(max_norm)


class OnlyIf(Identity):
    """Makes the update around it do nothing unless `condition` holds. No state."""

    condition: jax.Array

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return inputs, {"accepted": self.condition}


class SkipNonfinite(Identity):
    def buffers(self, layout: Layout) -> Declared:
        return {"skipped": Shared(lambda _: jnp.zeros((), jnp.int32), counts_skips=True)}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        finite, skipped = all_finite(inputs), buffers["skipped"]
        skipped = jnp.where(finite, skipped, optax.safe_increment(skipped))
        return inputs, {"skipped": skipped, "accepted": finite}


@recipe
def skip_nonfinite(tx: Stage) -> Rule:
    """Skip every update whose input has a NaN or infinite entry, however many there are.

    A skipped update is zero and leaves the state as it was, in `tx` and in any gradtx chain around
    it. `state["skipped"]` counts them. Put it outside `optax.MultiSteps`, whose accumulator would
    otherwise keep the NaN.

    >>> tx = gradtx.skip_nonfinite(optax.MultiSteps(gradtx.adam(1e-3), 4))
    >>> update, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
    >>> print(update, state["skipped"])
    [0. 0.] 1
    """
    return in_sequence(SkipNonfinite(), rule_of(tx))
