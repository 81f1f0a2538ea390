"""Cache rules: which positions a step recomputes. They are registered in --help's order."""

# isort: skip_file
from jax_slowfast.caches import none, dllm, by_block  # noqa: F401
from jax_slowfast.caches.base import EXACT, CacheRule
from jax_slowfast.config.registry import register

# A causal model's decoder knows which keys are final, so there is no rule to ask.
register(EXACT)(CacheRule)
