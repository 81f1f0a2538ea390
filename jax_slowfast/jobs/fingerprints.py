"""Short digests, by which stored results know their model, settings and input."""

import hashlib
import json
from typing import Any

from jax_slowfast.engine.generator import Generator


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def model_digest(generator: Generator) -> str:
    return digest([generator.checkpoint.fingerprint(), generator.dtype])
