"""Other libraries' methods, at their best settings."""

import jax
import optax


def optax_muon(rate, b1=0.95, b2=0.999, weight_decay=1e-4):
    """At its best: attention kernels as matrices, and steps of AdamW's size."""

    def axes(p):
        rows = (0, 1) if p.ndim == 3 and p.shape[0] < p.shape[2] else (0,)
        columns = tuple(range(len(rows), p.ndim))
        return optax.contrib.MuonDimensionNumbers(rows, columns) if columns else None

    return optax.contrib.muon(
        rate,
        beta=b1,
        adam_b2=b2,
        weight_decay=weight_decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(axes, params),
    )
