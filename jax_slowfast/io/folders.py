"""Where the product keeps what it can make or fetch again."""

import os
from pathlib import Path

VARIABLE = "SLOWFAST_CACHE_DIR"


def cache_folder(name: str) -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).expanduser() / name
    # Imported late, since the images of rented machines often lack it, and can name a folder.
    import platformdirs

    return platformdirs.user_cache_path("jax_slowfast") / name
