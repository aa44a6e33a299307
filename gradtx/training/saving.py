"""Saves a run in a folder with Orbax, so that the same call goes on from there."""

import importlib
import os
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gradtx.core.transformation import Transformation
from gradtx.settings import Tree
from gradtx.training.loop import LoopState
from gradtx.training.result import FitHistory

type Folder = str | os.PathLike

_SECONDS_BETWEEN_SAVES = 60


def _orbax() -> Any:
    return importlib.import_module("orbax.checkpoint")


def _numbered(tree: Tree) -> dict[str, Any]:
    """Orbax refuses an empty array."""
    return {str(at): x for at, x in enumerate(jax.tree.leaves(tree)) if x.size}


def _refilled(like: Tree, arrays: dict[str, Any]) -> Tree:
    treedef: Any
    leaves, treedef = jax.tree.flatten(like)
    blank = lambda x: np.zeros(x.shape, x.dtype)
    return treedef.unflatten(
        arrays[str(at)] if str(at) in arrays else blank(x) for at, x in enumerate(leaves)
    )


def summary(data: Tree) -> str:
    """Enough of some arrays to tell them from others."""
    leaves = jax.tree.leaves(data)
    readable = (x for x in leaves if x.ndim and x.is_fully_addressable)
    samples = (np.asarray(x[:: 1 + len(x) // 64]).tobytes() for x in readable)
    checksum = zlib.crc32(b"".join([repr([x.shape for x in leaves]).encode(), *samples]))
    return f"{len(leaves)} arrays with checksum {checksum}"


def name_of(tx: Any) -> str:
    return repr(tx) if isinstance(tx, Transformation) else type(tx).__name__


class Checkpoints:
    """The last two saves of one run, which `identity` tells from any other."""

    def __init__(self, folder: Folder, identity: dict[str, str], every: int | None) -> None:
        self._ocp, self._identity, self._every = _orbax(), identity, every
        options = self._ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = self._ocp.CheckpointManager(Path(folder).resolve(), options=options)
        self._saved_at = time.monotonic()

    def restore(self, at: LoopState, history: FitHistory) -> tuple[LoopState, FitHistory]:
        """The last save, or else these, which must be of the same form."""
        if (step := self._manager.latest_step()) is None:
            return at, history
        args = self._ocp.args
        saved = self._manager.restore(
            step, args=args.Composite(identity=args.JsonRestore())
        ).identity
        if changed := [name for name, text in self._identity.items() if saved.get(name) != text]:
            raise ValueError(
                f"{self._manager.directory} holds a run with another {changed[0]}: "
                f"{saved.get(changed[0])}, not {self._identity[changed[0]]}. Give a new folder"
            )
        parts = {"loop": args.StandardRestore(_numbered(at)), "history": args.PyTreeRestore()}
        found = self._manager.restore(step, args=args.Composite(**parts))
        return _refilled(at, found.loop), _refilled(history, jax.device_get(found.history))

    def is_due(self, steps: int) -> bool:
        if self._every:
            return steps % self._every == 0
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES

    def save(self, at: LoopState, history: FitHistory) -> None:
        args, steps = self._ocp.args, int(at.steps)
        if steps > (self._manager.latest_step() or 0):
            parts = args.Composite(
                identity=args.JsonSave(self._identity),
                loop=args.StandardSave(_numbered(at)),
                history=args.PyTreeSave(_numbered(history)),
            )
            self._manager.save(steps, args=parts)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._manager.close()


def computed_once(folder: Folder, identity: str, like: Tree, compute: Any) -> Tree:
    """`compute()`, whose result is `like` this, or what it gave before for the same `identity`."""
    path = Path(folder).resolve() / f"{zlib.crc32(identity.encode()):08x}"
    with _orbax().StandardCheckpointer() as checkpointer:
        if path.exists():
            return _refilled(like, checkpointer.restore(path))
        result = jax.device_get(compute())
        checkpointer.save(path, _numbered(result))
    return result
