"""The kinds of setting, written as annotations that `recipe` enforces."""

import contextlib
import dataclasses
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Annotated, Any, Union, get_args, get_origin

import jax
import jax.numpy as jnp
import numpy as np

type Tree = Any  # Any class can be registered as a pytree.
type Leaves = list[jax.Array]
type Scalar = float | jax.Array | np.ndarray | np.number
type Setting = Any  # A rule's field: a number, or a schedule until an update evaluates it.

# In float32, a schedule that ends at 0 can overshoot it by this much, times its first value if
# that is above 1. The first value itself cannot.
_OVERSHOOT = 2.0**-18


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
    pair: bool = False

    def check(self, name: str, value: Any, slack: Scalar | None = None) -> Any:
        """Return `value` as a Python number, a wide array or a `Schedule` that checks itself."""
        if self.pair:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError(f"{name} must be a pair of numbers in {self}, not {value!r}")
            return tuple(dataclasses.replace(self, pair=False).check(name, x) for x in value)
        if type(value) is (int if self.integer else float) and self.low < value < self.high:
            return value
        if (value is None and self.optional) or isinstance(value, Schedule):
            return value
        if callable(value) and self.schedule:
            return Schedule(value, name, self)
        if isinstance(value, jax.core.Tracer):
            return value if self.integer else self._check_traced(name, value, slack)
        number = np.asarray(value)
        kind = "an integer" if self.integer else "a number"
        wanted = f"{name} must be {kind} in {self}" + " or a schedule" * self.schedule
        if not any(jnp.issubdtype(number.dtype, real) for real in (jnp.integer, jnp.floating)):
            raise TypeError(f"{wanted}, not {value!r}")
        if _is_narrow_float(number.dtype):
            wanted += f" after rounding to {number.dtype} ({_WIDER})"
        number = number.astype(float)
        legal = self._contains(number, 0.0 if slack is None else np.asarray(slack)).all() and (
            self.array or number.ndim == 0
        )
        if not legal or (self.integer and number % 1):
            raise ValueError(f"{wanted}, not {value}")
        if number.ndim:
            return number
        return int(number) if self.integer else float(number)

    def _check_traced(self, name: str, value: jax.Array, slack: Scalar | None) -> jax.Array:
        """A traced value cannot raise an error, so one that is out of range becomes NaN."""
        if _is_narrow_float(value.dtype) and self.high == 1:
            raise ValueError(f"{name} must be a number in {self}, not {value.dtype} ({_WIDER})")
        value = value.astype(jnp.promote_types(value.dtype, "float32"))
        legal = self._contains(value, _OVERSHOOT if slack is None else slack)
        return jnp.where(legal, value, jnp.nan)

    def _contains(self, x: Any, slack: Scalar) -> Any:
        above = x >= self.low - slack if self.brackets[0] == "[" else x > self.low
        return above & (x <= self.high if self.brackets[1] == "]" else x < self.high)

    def __str__(self) -> str:
        return f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"


_WIDER = "0.999 can round to 1: give inject_hyperparams hyperparam_dtype=jnp.float32"


def _is_narrow_float(dtype: np.dtype) -> bool:
    return dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["fn"], meta_fields=["name", "range"]
)
@dataclasses.dataclass(frozen=True)
class Schedule:
    """A setting that is a function of the step count. A rule sees only its current value."""

    fn: Callable
    name: str = dataclasses.field(default="", compare=False)
    range: Interval | None = dataclasses.field(default=None, compare=False)

    def __call__(self, count: jax.Array) -> Scalar:
        value = self.fn(count)
        if self.range is None:
            return value
        is_traced = isinstance(value, jax.core.Tracer)
        if isinstance(value, jax.Array) and not is_traced and not value.ndim:
            value = value.item()
        may_be_low = is_traced or (np.asarray(value) < self.range.low).any()
        return self.range.check(
            self.name, value, self._slack(count, is_traced) if may_be_low else 0
        )

    def _slack(self, count: jax.Array, is_traced: bool) -> Scalar:
        if isinstance(count, jax.core.Tracer) and not is_traced:
            return 0.0  # The value does not depend on the count, so it is the first value too.
        first = jnp.abs(jnp.asarray(self.fn(np.int32(0))))
        return jnp.where(count == 0, 0, _OVERSHOOT * jnp.maximum(first, 1))


@dataclasses.dataclass(frozen=True)
class Selection:
    """A tree of choices with no arrays in it, as one value that is quick to compare."""

    treedef: Any
    leaves: tuple


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selector:
    """A setting, such as a mask, that chooses among the parameters. It is read at every update."""

    choice: Any  # A tree, or a function from the parameters to one.

    @classmethod
    def check(cls, name: str, value: Any) -> Any:
        return value if value is None or isinstance(value, bool | cls) else cls(value)

    def __call__(self, params: Tree) -> Tree:
        # An Equinox module is callable, but one that holds the choices is a tree like any other.
        is_function = callable(self.choice) and type(self.choice) is not type(params)
        return self.choice(params) if is_function else self.choice


def derive(fn: Callable, *settings: Setting) -> Setting:
    """`fn(*settings)`, or the schedule of that value if any of the settings is a schedule.

    >>> half = gradtx.extend.derive(lambda rate: rate / 2, optax.constant_schedule(1.0))
    """
    if any(map(callable, settings)):
        return Schedule(functools.partial(_at_count, fn, settings))
    return fn(*settings)


def _at_count(fn: Callable, settings: tuple, count: jax.Array) -> Scalar:
    return fn(*(setting(count) if callable(setting) else setting for setting in settings))


def complement(decay: Setting) -> Setting:
    """`1 - decay`, taken in Python's float64. In float32, `1 - 0.99999` is off by one in 700.

    >>> gradtx.extend.complement(0.75)
    0.25
    """
    return derive(operator.sub, 1, decay)


def is_zero(setting: Setting) -> bool:
    """Whether a setting is known now to be zero, so that its term can be left out."""
    return isinstance(setting, int | float) and setting == 0


def signature(fn: Callable) -> inspect.Signature:
    """Since Python 3.14, `inspect` evaluates annotations, which may name what is not imported."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


def checker(fn: Callable) -> Callable[..., inspect.BoundArguments]:
    """A function that binds arguments as `fn` would, and checks those annotated with a kind."""
    declared = signature(fn)
    checks: dict[str, Callable] = {}
    for name, parameter in declared.parameters.items():
        annotation = parameter.annotation
        if isinstance(annotation, str):
            with contextlib.suppress(NameError):
                annotation = eval(annotation, inspect.unwrap(fn).__globals__)
        is_union = get_origin(annotation) in (Union, types.UnionType)
        for member in get_args(annotation) if is_union else [annotation]:
            for kind in getattr(getattr(member, "__value__", member), "__metadata__", ()):
                if isinstance(kind, Interval):
                    checks[name] = dataclasses.replace(
                        kind, optional=kind.optional or is_union
                    ).check
                elif kind is Selector:
                    checks[name] = kind.check

    def check(*args: Any, **kwargs: Any) -> inspect.BoundArguments:
        try:
            call = declared.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{fn.__name__}(): {error}") from None
        call.apply_defaults()
        for name, check_one in checks.items():
            call.arguments[name] = check_one(name, call.arguments[name])
        return call

    return check


def checked[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Make `fn` check the arguments that it annotates with a kind."""
    check = checker(fn)

    @functools.wraps(fn)
    def checking(*args: P.args, **kwargs: P.kwargs) -> R:
        call = check(*args, **kwargs)
        return fn(*call.args, **call.kwargs)

    return checking


COUNT = Interval(1, integer=True)
type Count = Annotated[int, COUNT]
type OptionalCount = Annotated[int | None, Interval(1, integer=True, optional=True)]
type NonNegative = Annotated[Scalar, Interval(0)]
type Positive = Annotated[Scalar, Interval(0, brackets="()")]
type Limit = Annotated[Scalar, Interval(0, brackets="[]")]
type Scheduled = Scalar | Callable[[jax.Array], Scalar]
type Decay = Annotated[Scheduled, Interval(0, 1, schedule=True)]
type OptionalDecay = Annotated[Scheduled | None, Interval(0, 1, schedule=True, optional=True)]
type DecayPair = Annotated[tuple[Scheduled, Scheduled], Interval(0, 1, schedule=True, pair=True)]
type Fraction = Annotated[Scheduled, Interval(0, 1, "[]", schedule=True)]
type Real = Annotated[Scheduled, Interval(-math.inf, brackets="()", schedule=True)]
type Rate = Annotated[Scheduled, Interval(0, schedule=True, array=True)]
type OptionalRate = Annotated[
    Scheduled | None, Interval(0, schedule=True, array=True, optional=True)
]
type Mask = Annotated[Tree | Callable[[Tree], Tree] | None, Selector]
