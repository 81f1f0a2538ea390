"""Losses and log-probabilities, as pure functions that JAX can differentiate."""
