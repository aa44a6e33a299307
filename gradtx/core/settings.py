"""The legal range of each kind of setting, written as an annotation that `recipe` enforces."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Tree: TypeAlias = Any
Scalar: TypeAlias = Any  # A Python number, or an array that may be traced.


@dataclasses.dataclass(frozen=True)
class Interval:
    """A range of numbers, with `brackets` such as "[)" to say which ends belong to it."""

    low: float
    high: float = math.inf
    brackets: str = "[)"
    integer: bool = False
    optional: bool = False
    schedule: bool = False
    array: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Return `value` as a Python number or a wide array. Traced values pass unchecked."""
        if (value is None and self.optional) or (callable(value) and self.schedule):
            return value
        if type(value) is (int if self.integer else float) and self.low < value < self.high:
            return value
        if isinstance(value, jax.core.Tracer):
            return value if self.integer else value.astype(jnp.promote_types(value.dtype, "f4"))
        number = np.asarray(value)
        kind = "an integer" if self.integer else "a number"
        wanted = f"{name} must be {kind} in {self}" + " or a schedule" * self.schedule
        real = jnp.issubdtype(number.dtype, jnp.integer) or jnp.issubdtype(
            number.dtype, jnp.floating
        )
        if not real:
            raise TypeError(f"{wanted}, not {value!r}")
        if number.dtype.itemsize < 4 and not jnp.issubdtype(number.dtype, jnp.integer):
            wanted += (
                f" after rounding to {number.dtype} (see hyperparam_dtype in inject_hyperparams)"
            )
        number = number.astype(float)
        above = number >= self.low if self.brackets[0] == "[" else number > self.low
        below = number <= self.high if self.brackets[1] == "]" else number < self.high
        legal = (above & below).all() and (self.array or number.ndim == 0)
        if not legal or (self.integer and number % 1):
            raise ValueError(f"{wanted}, not {value}")
        if number.ndim:
            return number
        return int(number) if self.integer else float(number)

    def __str__(self) -> str:
        return f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"


def checker(fn: Callable) -> Callable[..., inspect.BoundArguments]:
    """A function that binds arguments as `fn` would, and checks those annotated with a range."""
    signature = inspect.signature(fn)
    intervals = {
        name: interval
        for name, parameter in signature.parameters.items()
        for interval in getattr(parameter.annotation, "__metadata__", ())
        if isinstance(interval, Interval)
    }

    def check(*args: Any, **kwargs: Any) -> inspect.BoundArguments:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{fn.__name__}(): {error}") from None
        call.apply_defaults()
        for name, interval in intervals.items():
            call.arguments[name] = interval.check(name, call.arguments[name])
        return call

    return check


COUNT = Interval(1, integer=True)
Decay: TypeAlias = Annotated[Scalar, Interval(0, 1)]
OptionalDecay: TypeAlias = Annotated[Scalar | None, Interval(0, 1, optional=True)]
Fraction: TypeAlias = Annotated[Scalar, Interval(0, 1, "[]")]
Real: TypeAlias = Annotated[Scalar, Interval(-math.inf, brackets="()")]
NonNegative: TypeAlias = Annotated[Scalar, Interval(0)]
Limit: TypeAlias = Annotated[Scalar, Interval(0, brackets="[]")]
Count: TypeAlias = Annotated[int, COUNT]
Rate: TypeAlias = Annotated[Scalar | Callable, Interval(0, schedule=True, array=True)]
OptionalRate: TypeAlias = Annotated[
    Scalar | Callable | None, Interval(0, schedule=True, array=True, optional=True)
]
Mask: TypeAlias = Tree | Callable[[Tree], Tree] | None


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """A setting that is a function of the step count. Rules see only its current value."""

    schedule: Callable[[jax.Array], Scalar]


def scheduled(setting: Any) -> Any:
    """Mark a callable setting as a schedule."""
    return Scheduled(setting) if callable(setting) else setting


def is_zero(setting: Scalar) -> bool:
    """Whether a setting is known now to be zero, so that its term can be left out."""
    return isinstance(setting, int | float) and setting == 0
