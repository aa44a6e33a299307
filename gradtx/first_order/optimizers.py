"""The first-order optimizers: recipes over the public stages, with Optax's arguments."""

import operator
from typing import Any

import jax.numpy as jnp

from gradtx.core.algebra import chain, identity, parallel, ratio, recall
from gradtx.core.transformation import Transformation, recipe
from gradtx.first_order.averages import (
    blend_with_past,
    centre,
    debiased_ema,
    running_max,
    running_norm,
    running_rms,
    scale_by_ema,
    scale_by_momentum,
)
from gradtx.first_order.scaling import (
    add_decayed_weights,
    add_epsilon,
    scale_by_learning_rate,
    scale_by_past_rms,
    scale_by_rms,
    scale_by_sign,
    scale_by_trust_ratio,
)
from gradtx.settings import (
    Decay,
    Mask,
    NonNegative,
    OptionalDecay,
    OptionalRate,
    Rate,
    complement,
    derive,
)


def _momentum(decay: Decay | None, nesterov: bool, dtype: Any = None) -> list[Transformation]:
    if nesterov and decay is None:
        raise ValueError("nesterov=True needs a momentum in [0, 1), not None")
    return [] if decay is None else [scale_by_momentum(decay, nesterov, dtype=dtype)]


@recipe
def sgd(
    learning_rate: Rate,
    momentum: OptionalDecay = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Transformation:
    """Gradient descent: `v = momentum * v + g; p -= rate * v`. One buffer, if it has momentum.

    >>> tx = gradtx.sgd(0.1, momentum=0.9, nesterov=True)
    """
    return chain(
        *_momentum(momentum, nesterov, accumulator_dtype), scale_by_learning_rate(learning_rate)
    )


@recipe
def adagrad(
    learning_rate: Rate, initial_accumulator_value: NonNegative = 0.1, eps: NonNegative = 1e-7
) -> Transformation:
    """AdaGrad: `p -= rate * g / sqrt(sum(g**2) + eps)`. One buffer.

    >>> textbook = gradtx.adagrad(0.1, initial_accumulator_value=0)
    """
    norm = chain(running_norm(initial_accumulator_value), add_epsilon(eps_root=eps))
    return chain(ratio(identity(), norm), scale_by_learning_rate(learning_rate))


@recipe
def adadelta(
    learning_rate: OptionalRate = None,
    rho: Decay = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
) -> Transformation:
    """Adadelta: `p -= rate * g * rms(past steps) / rms(g)`, by default at rate 1. Two buffers.

    >>> tx = gradtx.adadelta()
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_rms(rho, 0, eps_root=eps),
        scale_by_past_rms(rho, eps),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def rmsprop(
    learning_rate: Rate,
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: OptionalDecay = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Transformation:
    """RMSProp: `p -= rate * g / rms(g)`. One buffer; centring and momentum add one each.

    >>> tx = gradtx.rmsprop(1e-3, centered=True)
    """
    spread = chain(
        centre(decay, debias=bias_correction) if centered else identity(),
        running_rms(
            decay,
            debias=bias_correction,
            initial_square=initial_scale,
            name="spread" if centered else "rms",
        ),
        add_epsilon(eps_root=eps) if eps_in_sqrt else add_epsilon(eps),
    )
    return chain(
        ratio(identity(), spread),
        scale_by_learning_rate(learning_rate),
        *_momentum(momentum, nesterov),
    )


@recipe
def scale_by_adam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """Adam's direction, `mean / (sqrt(mean_square + eps_root) + eps)`, debiased. Two buffers.

    >>> tx = gradtx.chain(gradtx.scale_by_adam(), gradtx.scale_by_learning_rate(1e-3))
    """
    mean = debiased_ema(b1, nesterov=nesterov, dtype=mu_dtype)
    return scale_by_rms(b2, eps, eps_root=eps_root, debias=True, numerator=mean)


@recipe
def adam(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """Adam: `p -= rate * mean(g) / rms(g)`, both corrected for their cold start. Two buffers.

    >>> tx = gradtx.adam(1e-3)
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def adamw(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """Adam with decoupled weight decay, which is multiplied by the rate. Two buffers.

    >>> tx = gradtx.adamw(optax.cosine_decay_schedule(1e-3, 1000), weight_decay=0.1)
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def nadam(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> Transformation:
    """Adam with Nesterov's look-ahead in its numerator. Two buffers.

    >>> tx = gradtx.nadam(1e-3)
    """
    return chain(*adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov).stages)


@recipe
def amsgrad(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Transformation:
    """AMSGrad: Adam, dividing by the largest RMS so far. Three buffers.

    >>> tx = gradtx.amsgrad(1e-3)
    """
    mean = (debiased_ema if bias_correction_mu else scale_by_ema)(b1, dtype=mu_dtype)
    rms = running_rms(b2, debias=bias_correction_nu)
    return chain(
        ratio(mean, chain(rms, running_max(), add_epsilon(eps, eps_root=eps_root))),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def adamax(
    learning_rate: Rate, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-8
) -> Transformation:
    """Adamax: Adam, dividing by a fading maximum of `|g| + eps`. Two buffers.

    >>> tx = gradtx.adamax(1e-3)
    """
    peak = chain(add_epsilon(eps), running_max(b2))
    return chain(ratio(debiased_ema(b1), peak), scale_by_learning_rate(learning_rate))


@recipe
def adabelief(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: OptionalRate = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """AdaBelief: Adam, dividing by the RMS of `g - mean(g)`. Two buffers.

    `eps_root` is added to the mean square at every step.

    >>> tx = gradtx.adabelief(1e-3)
    """
    surprise = chain(
        parallel(jnp.subtract, identity(), recall("mean")),
        add_epsilon(eps_root=derive(operator.truediv, eps_root, complement(b2))),
        running_rms(b2, debias=True, name="surprise"),
        add_epsilon(eps),
    )
    return chain(
        ratio(debiased_ema(b1, nesterov=nesterov), surprise),
        add_decayed_weights(0 if weight_decay is None else weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def lion(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.99,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-3,
    mask: Mask = None,
) -> Transformation:
    """Lion: `p -= rate * sign(b1 * mean + (1 - b1) * g)`, then `mean` takes in `g`. One buffer.

    >>> tx = gradtx.lion(1e-4)
    """
    return chain(
        blend_with_past(b1, b2, dtype=mu_dtype),
        scale_by_sign(),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def lamb(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> Transformation:
    """LAMB: AdamW, with each leaf's step in proportion to that leaf's norm. Two buffers.

    >>> tx = gradtx.lamb(1e-3)
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )
