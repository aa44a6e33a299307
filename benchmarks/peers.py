"""Other libraries' methods, at their best settings."""

import optax

from gradtx import extend


def optax_muon(rate, b1=0.95, b2=0.999, weight_decay=1e-4, hidden_only=False, outer=()):
    """With the true axes of every kernel, and steps of AdamW's size.

    With `hidden_only`, the layers named in `outer` take Adam's step.
    """

    def for_model(params):
        layout = extend.Layout(params)
        is_left_out = lambda path: hidden_only and path.split("/")[2] in outer
        axes = [
            optax.contrib.MuonDimensionNumbers(*x) if x.inputs and not is_left_out(path) else None
            for path, x in zip(layout.paths, extend.matrix_axes(layout), strict=True)
        ]
        return optax.contrib.muon(
            rate,
            beta=b1,
            adam_b2=b2,
            weight_decay=weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=layout.place(axes),
        )

    return optax.GradientTransformation(
        lambda params: for_model(params).init(params),
        lambda updates, state, params: for_model(params).update(updates, state, params),
    )
