"""What it takes to write a rule of your own. The built-in rules are written with the same names."""

from gradtx.arrays.numerics import average, average_rms, norm, rms, total
from gradtx.core.algebra import Identity, Wrapper
from gradtx.core.buffers import Buffer, Shared
from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout, map_leaves
from gradtx.core.rule import Buffers, Context, Declared, Part, Rule
from gradtx.core.transformation import rule_of
from gradtx.extend.contract import check
from gradtx.matrix.blocks import BlockRule
from gradtx.matrix.products import coarse_matmul, toward_eigenbasis
from gradtx.matrix.views import Axes, Choices, Side, matrix_axes, roles
from gradtx.settings import (
    Count,
    Decay,
    DecayPair,
    Fraction,
    Leaves,
    Limit,
    Mask,
    NonNegative,
    OptionalDecay,
    OptionalRate,
    Positive,
    Rate,
    Real,
    Setting,
    complement,
    derive,
)

__all__ = [
    "Axes",
    "BlockRule",
    "Buffer",
    "Buffers",
    "Choices",
    "Context",
    "Count",
    "Decay",
    "DecayPair",
    "Declared",
    "Fraction",
    "Gain",
    "Identity",
    "Layout",
    "Leaves",
    "Limit",
    "Mask",
    "NonNegative",
    "OptionalDecay",
    "OptionalRate",
    "Part",
    "Positive",
    "Rate",
    "Real",
    "Rule",
    "Setting",
    "Shared",
    "Side",
    "Wrapper",
    "average",
    "average_rms",
    "check",
    "coarse_matmul",
    "complement",
    "derive",
    "map_leaves",
    "matrix_axes",
    "norm",
    "rms",
    "roles",
    "rule_of",
    "total",
    "toward_eigenbasis",
]
