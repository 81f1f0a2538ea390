"""Fast sampling of masked diffusion language models in JAX."""

from pathlib import Path as _Path

__version__ = "0.1.0"

# `convert` and `configs` install inside this package, but a checkout keeps them beside it.
if not (_Path(__file__).parent / "configs").is_dir():
    __path__.append(str(_Path(__file__).parents[1]))
