"""A word from a fixed list that can pass through `jit` and `vmap`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Label:
    """Prints as a string and compares equal to it. A batch acts as an array of strings."""

    code: Any
    words: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Label):
            return self.code == other.code if self.words == other.words else False
        return self.code == (self.words.index(other) if other in self.words else -1)

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __hash__(self) -> int:
        return hash(str(self))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.code)

    def __getitem__(self, index: Any) -> "Label":
        # JAX would clamp an index that is out of range.
        code = self.code if isinstance(self.code, jax.core.Tracer) else np.asarray(self.code)
        return Label(code[index], self.words)

    def __iter__(self) -> Iterator:
        return iter(np.asarray(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(np.array(self.words, dtype or object)[np.asarray(self.code)])

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def __str__(self) -> str:
        return "<traced>" if isinstance(self.code, jax.core.Tracer) else str(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return str(self) if np.ndim(self.code) else repr(str(self))
