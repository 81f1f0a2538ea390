"""Timings and comparisons on the device at hand, and the model shapes that they use."""
