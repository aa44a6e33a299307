"""SOAP, Shampoo and Muon, as recipes. All take rates and schedules of AdamW's scale."""

from gradtx.core.algebra import chain, graft, recall
from gradtx.core.transformation import Transformation, recipe
from gradtx.first_order.averages import debiased_ema
from gradtx.first_order.optimizers import scale_by_adam
from gradtx.first_order.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.matrix.eigenbasis import in_eigenbasis
from gradtx.matrix.orthogonal import fading, orthogonalize
from gradtx.matrix.roots import scale_by_inverse_roots
from gradtx.matrix.views import Choices, on_matrices
from gradtx.settings import Count, Decay, Mask, NonNegative, Rate


@recipe
def soap(
    learning_rate: Rate,
    b1: Decay = 0.8,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    *,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    every: Count = 40,
    matrices: Choices = True,
) -> Transformation:
    """SOAP: NAdamW in the eigenbasis of each matrix's KL-Shampoo factors, with a flat boost.

    `every` and `matrices` are as in `in_eigenbasis`. `gradtx.describe` shows the state's size.

    >>> tx = gradtx.soap(optax.cosine_decay_schedule(3e-3, 1000), weight_decay=0.1)
    """
    adam = scale_by_adam(b1, b2, eps, nesterov=True)
    return chain(
        in_eigenbasis(adam, b2, every=every, flat_boost=0.25, matrices=matrices),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def shampoo(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    *,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    every: Count = 40,
    matrices: Choices = True,
) -> Transformation:
    """Shampoo: momentum times inverse roots of the factors, at the length of Adam's step.

    Vectors and scalars get Adam's step itself. The arguments are those of `soap`.

    >>> tx = gradtx.shampoo(1e-3)
    """
    adam = scale_by_adam(b1, b2, eps)
    direction = scale_by_inverse_roots(b2, every=every, numerator=recall("mean"), matrices=matrices)
    return chain(
        on_matrices(graft(adam, direction), adam, matrices=matrices),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def muon(
    learning_rate: Rate,
    b1: Decay = 0.95,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    *,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    matrices: Choices = True,
) -> Transformation:
    """Muon: orthogonalized Nesterov momentum for hidden matrices, and NAdam for other leaves.

    A matrix's step fades once its gradient is under a quarter of its momentum, or its momentum is
    under `eps`. `b2` is NAdam's. State: one buffer for a hidden matrix, two for the rest.

    >>> tx = gradtx.muon(1e-3)
    """
    momentum, direction = debiased_ema(b1, nesterov=True), orthogonalize(4, matrices=matrices)
    hidden = fading(momentum, direction, eps, matrices=matrices)
    adam = scale_by_adam(b1, b2, eps, nesterov=True)
    return chain(
        on_matrices(hidden, adam, matrices=matrices, hidden_only=True),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
