"""Gives each buffer of a rule its key in the state, and each of its parts its leaves."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gradtx.core.buffers import Buffer, Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Part, Rule, Slot
from gradtx.settings import Tree

type State = dict[str, Any]
type Fetch = Callable[[str, Buffer | Shared, Layout], Tree]

RESERVED = "count", "remainder", "frozen"


def _fields(rule: Rule, layout: Layout) -> Iterator[tuple[str, list[tuple[Rule, Layout]]]]:
    """Each field that holds rules, and each of those with its leaves."""
    for name, value in vars(rule).items():
        parts = value if type(value) in (tuple, list) else [value]
        if parts and isinstance(parts[0], Rule):
            scope = rule.scope(name, layout)
            scopes = scope if isinstance(scope, list) else [scope] * len(parts)
            yield name, list(zip(parts, scopes, strict=True))


def bind(rule: Rule, layout: Layout, fetch: Fetch, prefixed: bool = True) -> Part:
    """`rule` with the value that `fetch` gives for each buffer.

    A repeated name is numbered in order of use, so that the state is flat however stages nest.
    Groups have no leaf in common, so buffers that are alike share their key between them.
    """
    forms: dict[str, Any] = {}

    def free_key(name: str, buffer: Buffer | Shared, taken: set[str]) -> str:
        form = (type(buffer), buffer.axes is None) if isinstance(buffer, Buffer) else object()
        keys = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        key = next(key for key in keys if key not in taken and forms.setdefault(key, form) == form)
        taken.add(key)
        return key

    def bind_part(rule: Rule, layout: Layout, storage: Any, prefix: str, taken: set[str]) -> Part:
        contents: dict[str, Any] = {}
        for name, buffer in rule.buffers(layout).items():
            buffer = buffer.stored_in(storage) if storage and buffer.kind != "exact" else buffer
            key = free_key(prefix + name, buffer, taken)
            stored = fetch(key, buffer, layout)
            contents[name] = Slot(name, key, buffer, layout, stored, stored)
        inherited = rule.storage or storage, prefix + rule.prefix * prefixed
        for name, members in _fields(rule, layout):
            branches = [set(taken) if rule.shares_buffers else taken for _ in members]
            rows = zip(members, branches, strict=True)
            parts = [bind_part(*member, *inherited, branch) for member, branch in rows]
            taken.update(*branches)
            contents[name] = parts[0] if isinstance(vars(rule)[name], Rule) else parts
        return Part(rule, layout, contents)

    return bind_part(rule, layout, None, "", set(RESERVED))


def state_of(slots: Iterator[Slot]) -> State:
    state: State = {}
    for slot in slots:
        state[slot.key] = slot.joined(state[slot.key]) if slot.key in state else slot.stored
    return state


def unfrozen(rule: Rule, layout: Layout) -> Layout:
    """Without the leaves that any part of `rule` freezes."""

    def frozen(rule: Rule, layout: Layout) -> Iterator[int]:
        yield from layout.active if rule.freezes else ()
        for _, members in _fields(rule, layout):
            for member in members:
                yield from frozen(*member)

    if not any(part.freezes for part in rule.walk()):
        return layout
    indices = set(frozen(rule, layout))
    return layout.subset([at for at, index in enumerate(layout.active) if index not in indices])


def with_current_keys(rule: Rule, layout: Layout, state: State) -> State:
    """Format 1 gave no key a prefix."""
    prefixes = tuple(part.prefix for part in rule.walk() if part.prefix)
    if not prefixes or any(key.startswith(prefixes) for key in state):
        return state
    keys = lambda prefixed: [x.key for x in bind(rule, layout, lambda *_: None, prefixed).slots()]
    current = dict(zip(keys(False), keys(True), strict=True))
    return {current.get(key, key): stored for key, stored in state.items()}
