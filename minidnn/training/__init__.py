"""Losses, optimizers, schedules, callbacks and the training loop."""
