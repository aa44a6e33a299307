"""The algebra, and the one place that knows about trees, dtypes and state."""
