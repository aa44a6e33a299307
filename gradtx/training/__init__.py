"""`fit` and `sweep`: loops that train on batches of data."""
