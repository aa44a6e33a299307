"""Loads CUTEst problems from sif2jax without its slow top-level import."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path


def load(kind, package=None):
    """The problems of one kind, such as "unconstrained_minimisation", by name."""
    root = Path(importlib.util.find_spec("sif2jax").origin).parent
    for name, folder in ("sif2jax", root), ("sif2jax.cutest", root / "cutest"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    module = importlib.import_module(f"sif2jax.cutest._{package or kind}")
    return {problem.name: problem for problem in getattr(module, f"{kind}_problems")}
