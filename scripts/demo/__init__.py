"""Trains the demo model, and measures the presets and the tuner on it."""
