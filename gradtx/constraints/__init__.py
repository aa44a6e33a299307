"""Bounds and constraints, as the solvers and the diagnostics share them."""
