"""Gives each group of a model's leaves a transformation of its own."""

import fnmatch
from collections.abc import Mapping
from typing import ClassVar, get_args

from gradtx.core.algebra import in_sequence
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Kind, Rule, furthest, run_apart
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.matrix.roles import Role
from gradtx.matrix.views import listener, roles
from gradtx.settings import Leaves

_ROLES = get_args(Role.__value__)
_MOST_LISTED = 40


class Freeze(Rule):
    gives: ClassVar[Kind] = "step"
    makes_step = False
    freezes = True

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return inputs, {}  # There are none.


@recipe
def freeze() -> Rule:
    """Leave a group's parameters as they are. No state.

    Its leaves are hidden from the whole gradtx chain around it: they have no buffer in any stage,
    and do not count in a global norm.

    >>> tx = gradtx.groups({"body": gradtx.freeze(), "*": gradtx.sgd(0.5)})
    >>> params = {"body": 1.0, "last": 1.0}
    >>> print(*tx.update(params, tx.init(params))[0].values())
    0.0 -0.5
    """
    return Freeze()


def _listed(paths: list[str]) -> str:
    rest = len(paths) - _MOST_LISTED
    return ", ".join(paths[:_MOST_LISTED]) + f", and {rest} more" * (rest > 0)


class Groups(Rule):
    patterns: tuple[str, ...]
    members: tuple[Rule, ...]

    gives: ClassVar[Kind] = "gradient"
    shares_buffers = True

    def _matches(self, layout: Layout) -> dict[int, list[str]]:
        """The patterns that each leaf matches, whether or not it is among the layout's own."""
        whole = layout.whole()
        has_roles = not set(_ROLES).isdisjoint(self.patterns)
        found = roles(whole) if has_roles else [None] * len(whole.active)
        fits = lambda pattern, index, role: (
            pattern == role or fnmatch.fnmatchcase("/".join(layout.keys[index]), pattern)
        )
        rows = zip(whole.active, found, strict=True)
        return {row[0]: [x for x in self.patterns if fits(x, *row)] for row in rows}

    def scope(self, field: str, layout: Layout) -> list[Layout]:
        matches, path = self._matches(layout), lambda index: "/".join(layout.keys[index])
        used = {pattern for patterns in matches.values() for pattern in patterns}
        if matches and (idle := [x for x in self.patterns if x not in used]):
            raise ValueError(
                f"the pattern {idle[0]!r} matches no leaf. A pattern is one of {_ROLES}, or a glob "
                f"such as 'encoder/*' on a whole path. The paths: {_listed([*map(path, matches)])}"
            )
        if missed := [path(index) for index in layout.active if not matches[index]]:
            raise ValueError(f"no pattern matches {_listed(missed)}. '*' would take all the rest")
        chosen = [matches[index][0] for index in layout.active]
        if (seen := listener.get()) is not None:
            seen.groups.update(zip(layout.paths, chosen, strict=True))
        positions = lambda pattern: [at for at, x in enumerate(chosen) if x == pattern]
        return [layout.subset(positions(pattern)) for pattern in self.patterns]

    def output_kind(self, given: Kind) -> Kind:
        return furthest(given, *(x.output_kind(given) for x in self.members if not x.freezes))

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        outputs, done = run_apart(buffers["members"], inputs, context)
        return outputs, {"members": done}


@recipe
def groups(transformations: Mapping[str, Stage]) -> Rule:
    """Give each leaf the transformation of the first pattern that it matches.

    A pattern is a glob on the leaf's keys, joined by "/", in which `*` spans any number of them. Or
    it is a role: "matrix", "embedding", "head" or "vector". A pattern that matches no leaf, and a
    leaf that matches no pattern, are errors. `describe` shows each leaf's group.

    Groups share their buffers' keys, so a leaf keeps its state when it moves to another group.

    >>> tx = gradtx.groups({"*/lora_?": gradtx.adamw(1e-3), "*": gradtx.freeze()})
    """
    if not isinstance(transformations, Mapping) or set(map(type, transformations)) != {str}:
        raise TypeError(
            "groups takes a dict from patterns to transformations, such as "
            f"{{'encoder/*': freeze(), '*': adamw(1e-3)}}, not {transformations!r}"
        )
    rules = map(rule_of, transformations.values())
    return Groups(tuple(transformations), tuple(x if x.freezes else in_sequence(x) for x in rules))
