"""Gradient transformations for JAX that decompose, from momentum to Newton."""

import importlib
import sys
from types import ModuleType

import optax

from gradtx import curvature, extend, problems
from gradtx.constraints.kinds import equal_zero, non_negative
from gradtx.core.algebra import (
    accumulate,
    carry_rounding,
    chain,
    graft,
    identity,
    leafwise,
    mix,
    parallel,
    parameters,
    ratio,
    recall,
)
from gradtx.core.leaves import apply_updates
from gradtx.core.restoring import restore_state
from gradtx.core.transformation import Transformation, recipe
from gradtx.first_order.averages import (
    bias_correction,
    blend_with_past,
    centre,
    debiased_ema,
    running_max,
    running_norm,
    running_rms,
    running_sum,
    scale_by_ema,
    scale_by_momentum,
)
from gradtx.first_order.conversion import from_optax, in_8bit, in_bfloat16
from gradtx.first_order.guards import clip_by_global_norm, skip_nonfinite
from gradtx.first_order.iterates import average_params, eval_params, schedule_free_adamw
from gradtx.first_order.optimizers import (
    adabelief,
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    amsgrad,
    lamb,
    lion,
    nadam,
    rmsprop,
    scale_by_adam,
    sgd,
)
from gradtx.first_order.progress import learning_rate, step_count
from gradtx.first_order.scaling import (
    add_decayed_weights,
    add_epsilon,
    scale,
    scale_by_learning_rate,
    scale_by_past_rms,
    scale_by_rms,
    scale_by_sign,
    scale_by_trust_ratio,
    shrink_weights,
)
from gradtx.matrix.describe import describe, state_bytes
from gradtx.matrix.eigenbasis import in_eigenbasis
from gradtx.matrix.optimizers import muon, shampoo, soap
from gradtx.matrix.orthogonal import orthogonalize
from gradtx.matrix.roots import scale_by_inverse_roots
from gradtx.matrix.views import Matrix, on_matrices
from gradtx.partition import freeze, groups
from gradtx.proximal.accelerated import proximal_gradient
from gradtx.proximal.groups import prox_group_lasso
from gradtx.proximal.projection import project
from gradtx.proximal.stages import prox_elastic_net, prox_l1
from gradtx.second_order.anderson import anderson_acceleration
from gradtx.second_order.lagrangian import augmented_lagrangian
from gradtx.second_order.line_search import backtracking_search, wolfe_search
from gradtx.second_order.newton import newton, newton_cg, scale_by_newton
from gradtx.second_order.objective import with_loss
from gradtx.second_order.quasi_newton import bfgs, lbfgs, scale_by_bfgs, scale_by_lbfgs
from gradtx.second_order.search import value_and_grad_from_state
from gradtx.second_order.tracking import track_sharpness
from gradtx.solvers.curves import curve_fit
from gradtx.solvers.equations import fixed_point, root
from gradtx.solvers.minimize import least_squares, minimize
from gradtx.solvers.result import Result
from gradtx.solvers.uncertainty import likelihood_errors, standard_errors
from gradtx.training.fit import fit
from gradtx.training.ranking import Sweep
from gradtx.training.result import Fit
from gradtx.training.sweep import sweep

# isort: split
# These are written with the names above.
from gradtx.recipes.adafactor import adafactor
from gradtx.recipes.kl_shampoo import kl_shampoo
from gradtx.recipes.normuon import normuon
from gradtx.recipes.prodigy import prodigy

# Pickles of a `Fit` from version 0.1 look for it under this name.
sys.modules["gradtx.drivers.fit"] = sys.modules[Fit.__module__]

__version__ = "0.2.0"
__all__ = [
    "Fit",
    "Matrix",
    "Result",
    "Sweep",
    "Transformation",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "add_decayed_weights",
    "add_epsilon",
    "amsgrad",
    "anderson_acceleration",
    "apply_updates",
    "augmented_lagrangian",
    "average_params",
    "backtracking_search",
    "bfgs",
    "bias_correction",
    "blend_with_past",
    "carry_rounding",
    "centre",
    "chain",
    "clip_by_global_norm",
    "curvature",
    "curve_fit",
    "debiased_ema",
    "describe",
    "equal_zero",
    "eval_params",
    "extend",
    "fit",
    "fixed_point",
    "freeze",
    "from_optax",
    "graft",
    "groups",
    "identity",
    "in_8bit",
    "in_bfloat16",
    "in_eigenbasis",
    "kl_shampoo",
    "lamb",
    "lbfgs",
    "leafwise",
    "learning_rate",
    "least_squares",
    "likelihood_errors",
    "lion",
    "minimize",
    "mix",
    "muon",
    "nadam",
    "newton",
    "newton_cg",
    "non_negative",
    "normuon",
    "on_matrices",
    "orthogonalize",
    "parallel",
    "parameters",
    "problems",
    "prodigy",
    "project",
    "prox_elastic_net",
    "prox_group_lasso",
    "prox_l1",
    "proximal_gradient",
    "ratio",
    "recall",
    "recipe",
    "restore_state",
    "rmsprop",
    "root",
    "running_max",
    "running_norm",
    "running_rms",
    "running_sum",
    "scale",
    "scale_by_adam",
    "scale_by_bfgs",
    "scale_by_ema",
    "scale_by_inverse_roots",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_newton",
    "scale_by_past_rms",
    "scale_by_rms",
    "scale_by_sign",
    "scale_by_trust_ratio",
    "schedule_free_adamw",
    "sgd",
    "shampoo",
    "shrink_weights",
    "skip_nonfinite",
    "soap",
    "standard_errors",
    "state_bytes",
    "step_count",
    "sweep",
    "track_sharpness",
    "value_and_grad_from_state",
    "with_loss",
    "wolfe_search",
]


def __getattr__(name: str) -> ModuleType:
    # matplotlib is optional, and slow to import.
    if name == "plot":
        return importlib.import_module("gradtx.plot")
    hint = f": optax.{name} works with gradtx" * (name in optax.__all__)
    raise AttributeError(f"module 'gradtx' has no attribute {name!r}{hint}")
