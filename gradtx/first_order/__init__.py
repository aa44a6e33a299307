"""Elementwise stages, and the optimizers made of them."""
