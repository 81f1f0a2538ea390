"""Cache rules: which positions a step recomputes. Each file registers one, in --help's order."""

# isort: skip_file
from jax_slowfast.caches import none, dllm, prefix, dual, rolling, exact  # noqa: F401
