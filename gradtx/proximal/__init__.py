"""Penalties and constraints that are not smooth."""
