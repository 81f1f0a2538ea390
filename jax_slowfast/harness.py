"""The model for lm-evaluation-harness. Importing this registers it there as `slowfast`."""

from jax_slowfast.evaluation.lm import SlowFastLM

__all__ = ["SlowFastLM"]
