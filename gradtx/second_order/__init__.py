"""Newton and quasi-Newton methods, and the searches that safeguard them."""
