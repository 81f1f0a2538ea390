"""Samplers: which positions a step commits. Each file registers one, in --help's order."""

# isort: skip_file
from jax_slowfast.samplers import slowfast, threshold, fixed, entropy, remdm  # noqa: F401
