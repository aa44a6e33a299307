"""What second derivatives say about a loss. Each function takes `(fun, params, *args)`."""

from gradtx.curvature.operator import gauss_newton

__all__ = ["gauss_newton"]
