"""A word from a fixed list that can pass through `jit` and `vmap`."""

import dataclasses
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Label:
    """Prints as a string and compares equal to it. A batch compares entry by entry."""

    code: jax.Array
    words: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Label):
            return self.code == other.code if self.words == other.words else False
        return self.code == (self.words.index(other) if other in self.words else -1)

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __hash__(self) -> int:
        return hash(str(self))

    def __getitem__(self, index: Any) -> "Label":
        return Label(self.code[index], self.words)

    def __str__(self) -> str:
        if isinstance(self.code, jax.core.Tracer):
            return "<traced>"
        return str(np.array(self.words)[np.asarray(self.code)])

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return str(self) if np.ndim(self.code) else repr(str(self))
