"""What second derivatives say about a loss.

Each diagnostic takes `(fun, params, *args)` and calls `fun(params, *args)`. Each also takes:

- `batch_size`: work through the examples, along the first axis of the arrays in `args`, that many
  at a time. The loss must be a mean over them.
- `key`: a random key for other probes than the fixed ones.
"""

from gradtx.curvature.eigen import eigenpairs, sharpness
from gradtx.curvature.local import Estimate
from gradtx.curvature.operator import gauss_newton
from gradtx.curvature.sampled import diagonal, noise_scale, spectral_density, trace
from gradtx.curvature.shape import classify, condition_number
from gradtx.curvature.stability import instability, stable_rate
from gradtx.curvature.steps import along, best_rate, forecast, hessian, hessian_vector_product
from gradtx.curvature.summary import report

__all__ = [
    "Estimate",
    "along",
    "best_rate",
    "classify",
    "condition_number",
    "diagonal",
    "eigenpairs",
    "forecast",
    "gauss_newton",
    "hessian",
    "hessian_vector_product",
    "instability",
    "noise_scale",
    "report",
    "sharpness",
    "spectral_density",
    "stable_rate",
    "trace",
]
