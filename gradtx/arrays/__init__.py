"""Single arrays: dtypes, arithmetic that stays in range, and placement on devices."""
