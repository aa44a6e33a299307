"""Loads CUTEst problems from sif2jax without its slow top-level import."""

import importlib
import importlib.machinery
import sys
import types
from pathlib import Path


def load(kind, package=None):
    """The problems of one kind, such as "unconstrained_minimisation", by name."""
    root = Path(importlib.machinery.PathFinder.find_spec("sif2jax").origin).parent
    for name, folder in ("sif2jax", root), ("sif2jax.cutest", root / "cutest"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    bases = vars(importlib.import_module("sif2jax._problem"))
    vars(sys.modules["sif2jax"]).update({k: x for k, x in bases.items() if "Abstract" in k})
    module = importlib.import_module(f"sif2jax.cutest._{package or kind}")
    return {problem.name: problem for problem in getattr(module, f"{kind}_problems")}
