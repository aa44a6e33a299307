"""Prodigy, by Mishchenko and Defazio (2023). It keeps numbers for the whole tree."""

from typing import ClassVar

import jax
import jax.numpy as jnp

import gradtx
from gradtx import extend
from gradtx.extend import (
    Buffer,
    Buffers,
    Context,
    Declared,
    Layout,
    Leaves,
    Setting,
    Shared,
    map_leaves,
)


class Prodigy(extend.Rule):
    """Adam on `distance * gradient`, at a rate in proportion to that estimated distance."""

    rate: Setting
    weights: tuple  # One minus each of the three decays.
    eps: Setting
    first_distance: Setting
    coefficient: Setting
    safeguard_warmup: bool
    weight_decay: extend.Rule

    gives: ClassVar = "step"
    takes: ClassVar = "direction"

    def buffers(self, layout: Layout) -> Declared:
        adam: Declared = {"scaled_mean": Buffer(), "scaled_rms": Buffer("magnitude")}
        adam |= {"mean_share": Shared(), "rms_share": Shared()}
        estimate: Declared = {"origin": Buffer("exact", "params"), "sum": Buffer()}
        return adam | estimate | {"progress": Shared(), "distance": Shared(self.first_distance)}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        w1, w2, _ = self.weights
        scaled = map_leaves(jnp.multiply, [inputs], [buffers["distance"]])
        new: Buffers = {
            "scaled_mean": map_leaves(extend.average, (buffers["scaled_mean"], scaled), [w1]),
            "scaled_rms": map_leaves(extend.average_rms, (buffers["scaled_rms"], scaled), [w2]),
            "mean_share": extend.average(buffers["mean_share"], 1, w1),
            "rms_share": extend.average(buffers["rms_share"], 1, w2),
        }
        rate = self.rate * buffers["distance"] * jnp.sqrt(new["rms_share"]) / new["mean_share"]
        new |= self._estimate(inputs, rate, buffers, context.unrounded_params)
        eps = jnp.maximum(new["distance"] * self.eps, jnp.finfo(rate.dtype).tiny)
        direction = map_leaves(
            lambda m, r, eps: m / (r + eps), (new["scaled_mean"], new["scaled_rms"]), [eps]
        )
        direction = buffers["weight_decay"].run(direction, context).outputs
        return map_leaves(jnp.multiply, [direction], [-rate]), new

    def _estimate(self, inputs: Leaves, rate: jax.Array, old: Buffers, params: Leaves) -> Buffers:
        """The distance is at least the progress along past gradients, over their size."""
        decay, growth = 1 - self.weights[2], old["distance"] / self.first_distance
        gain = growth * (old["distance"] if self.safeguard_warmup else rate)
        summed = map_leaves(lambda s, x, a, b: a * s + b * x, (old["sum"], inputs), [decay, gain])
        moves = map_leaves(jnp.subtract, (old["origin"], params))
        along = extend.total(
            [(x.conj() * move).real for x, move in zip(inputs, moves, strict=True)]
        )
        progress = decay * old["progress"] + growth * rate * along
        size = extend.total([abs(x) for x in summed])
        bound = self.coefficient * progress / jnp.where(size == 0, 1, size)
        return {
            "sum": summed,
            "progress": progress,
            "distance": jnp.maximum(old["distance"], bound),
        }


@gradtx.recipe
def prodigy(
    learning_rate: extend.Rate = 1.0,
    betas: extend.DecayPair = (0.9, 0.999),
    beta3: extend.OptionalDecay = None,
    eps: extend.NonNegative = 1e-8,
    estim_lr0: extend.Positive = 1e-6,
    estim_lr_coef: extend.NonNegative = 1.0,
    weight_decay: extend.Rate = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: extend.Mask = None,
) -> extend.Rule:
    """Prodigy: AdamW that finds its own rate, from an estimate of the distance to the solution.

    Leave `learning_rate` at 1, or give a schedule that peaks there. The estimate starts at
    `estim_lr0` and only grows; it is `state["distance"]`. `beta3` is by default the root of
    `betas[1]`. State: four buffers, one of which is a copy of the first parameters.

    >>> tx = gradtx.prodigy(optax.cosine_decay_schedule(1.0, 1000), weight_decay=0.1)
    """
    beta3 = extend.derive(pow, betas[1], 0.5) if beta3 is None else beta3
    weights = tuple(map(extend.complement, (*betas, beta3)))
    decay = extend.rule_of(gradtx.add_decayed_weights(weight_decay, weight_decay_mask))
    return Prodigy(learning_rate, weights, eps, estim_lr0, estim_lr_coef, safeguard_warmup, decay)
