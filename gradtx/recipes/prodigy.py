"""Prodigy, by Mishchenko and Defazio (2023). It keeps numbers for the whole tree."""

from typing import ClassVar

import jax.numpy as jnp

import gradtx
from gradtx import extend
from gradtx.extend import Buffer, Buffers, Context, Declared, Layout, Leaves, Setting, Shared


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
        trees = {"mean": Buffer(), "rms": Buffer("magnitude"), "sum": Buffer()}
        numbers = {name: Shared() for name in ("progress", "mean_share", "rms_share")}
        return (
            trees
            | numbers
            | {"origin": Buffer("exact", "params"), "distance": Shared(self.first_distance)}
        )

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        (w1, w2, w3), distance, each = self.weights, buffers["distance"], extend.map_leaves
        mean_share = extend.average(buffers["mean_share"], 1, w1)
        rms_share = extend.average(buffers["rms_share"], 1, w2)
        rate = distance * self.rate * jnp.sqrt(rms_share) / mean_share
        scaled = each(jnp.multiply, [inputs], [distance])
        mean = each(extend.average, (buffers["mean"], scaled), [w1])
        rms = each(extend.average_rms, (buffers["rms"], scaled), [w2])

        # The distance is at least the progress along past gradients, over their size.
        gain = (distance if self.safeguard_warmup else rate) / self.first_distance
        summed = each(lambda s, x, w, c: s - w * s + c * x, (buffers["sum"], scaled), [w3, gain])
        travelled = each(jnp.subtract, (buffers["origin"], context.unrounded_params))
        gained = extend.total([(x.conj() * d).real for x, d in zip(scaled, travelled, strict=True)])
        progress = (1 - w3) * buffers["progress"] + rate / self.first_distance * gained
        size = extend.total([abs(x) for x in summed])
        distance = jnp.maximum(
            distance, self.coefficient * progress / jnp.where(size == 0, 1, size)
        )

        floor = jnp.maximum(distance * self.eps, jnp.finfo(distance.dtype).tiny)
        direction = each(lambda m, r, floor: m / (r + floor), (mean, rms), [floor])
        direction = buffers["weight_decay"].run(direction, context).outputs
        numbers = {
            "distance": distance,
            "progress": progress,
            "mean_share": mean_share,
            "rms_share": rms_share,
        }
        return each(jnp.multiply, [direction], [-rate]), {
            "mean": mean,
            "rms": rms,
            "sum": summed,
        } | numbers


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
