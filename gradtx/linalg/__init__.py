"""Linear algebra on vectors that are lists of real arrays."""
