"""Samplers: which positions a step may commit, and which it does."""
