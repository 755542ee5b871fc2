"""Whole jobs, from a user's data to a good model, composed from the core."""
