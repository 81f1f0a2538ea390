"""Continuous batching: the scheduler, and the compiled program that it calls."""
