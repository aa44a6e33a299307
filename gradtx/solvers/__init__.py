"""`minimize` and its kin: loops that run a method to a checked answer."""
