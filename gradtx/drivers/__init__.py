"""The loops that run a transformation to a result."""
