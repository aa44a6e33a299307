"""NorMuon, by Li, Liu, Liang, Chen and Zhao (2025). It keeps one number for each neuron."""

import jax
import jax.numpy as jnp

import gradtx
from gradtx import extend
from gradtx.extend import Buffer, Buffers, Context, Declared, Layout, Leaves, Setting, rms


class NeuronRms(extend.Rule):
    """Divides each neuron's weights by their moving RMS, then gives each matrix an RMS of 0.2."""

    weight: Setting
    eps: Setting
    matrices: extend.Choices

    def buffers(self, layout: Layout) -> Declared:
        axes = [x.inputs for x in extend.matrix_axes(layout, self.matrices)]
        return {"neuron_rms": Buffer("magnitude", axes=axes)}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        def observe(x: jax.Array, old: jax.Array, axes: extend.Axes) -> jax.Array:
            return extend.average_rms(old, rms(x, axes.inputs), self.weight)

        def normalize(x: jax.Array, size: jax.Array, axes: extend.Axes) -> jax.Array:
            tiny = jnp.finfo(size.dtype).tiny
            x = x / (size + jnp.maximum(self.eps, tiny))
            return 0.2 * x / jnp.maximum(rms(x, axes.inputs + axes.outputs), tiny)

        axes = extend.matrix_axes(context.layout, self.matrices)
        sizes = extend.map_leaves(observe, (inputs, buffers["neuron_rms"], axes))
        return extend.map_leaves(normalize, (inputs, sizes, axes)), {"neuron_rms": sizes}


@gradtx.recipe
def normuon(
    learning_rate: extend.Rate,
    b1: extend.Decay = 0.95,
    b2: extend.Decay = 0.95,
    eps: extend.NonNegative = 1e-8,
    *,
    nesterov: bool = False,
    weight_decay: extend.Rate = 1e-4,
    mask: extend.Mask = None,
    matrices: extend.Choices = True,
) -> gradtx.Transformation:
    """NorMuon: orthogonalized momentum, evened out between neurons, and Adam for other leaves.

    A neuron is a column of a kernel, or a row of a leaf named `weight`, as in Equinox. It takes
    rates of AdamW's scale. State: one buffer and one vector for a matrix, two buffers for the rest.

    >>> tx = gradtx.normuon(1e-3, weight_decay=0.1)
    """
    on_matrices = gradtx.chain(
        gradtx.debiased_ema(b1, nesterov=nesterov),
        gradtx.orthogonalize(matrices=matrices),
        NeuronRms(extend.complement(b2), eps, matrices),
    )
    adam = gradtx.scale_by_adam(b1, b2, eps, nesterov=nesterov)
    return gradtx.chain(
        gradtx.on_matrices(on_matrices, adam, matrices=matrices),
        gradtx.add_decayed_weights(weight_decay, mask),
        gradtx.scale_by_learning_rate(learning_rate),
    )
