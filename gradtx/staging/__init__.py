"""Compiles calls on users' functions, keyed on what JAX traces."""
