"""Holding weights on a backend, and running programs on them."""
