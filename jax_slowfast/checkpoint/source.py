"""Where a checkpoint's files come from: a folder, the demo, the Hugging Face hub or a bucket."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_slowfast.checkpoint.manifest import MANIFEST
from jax_slowfast.errors import InputError
from jax_slowfast.io import gcs
from jax_slowfast.io.locks import advice_on_locks
from jax_slowfast.io.text import expanded

DEMO = "demo"
DEMO_FOLDER = Path(__file__).parents[1] / "demo" / "model"
HUB_ID = r"\w[\w.-]*/[\w.-]+"
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
FIRST_FILES = ["config.json", MANIFEST, ADAPTER_CONFIG, MODELOPT_CONFIG]
"""Enough to tell what a folder holds."""


@dataclass(frozen=True)
class Source:
    """A folder, which for a remote model is a local copy that is filled as files are needed."""

    folder: Path
    hub_id: str | None = None
    bucket_path: str | None = None

    @classmethod
    def find(cls, name: str, *, kind: str = "model", revision: str | None = None) -> "Source":
        path = expanded(name)
        if name == DEMO:
            return cls(DEMO_FOLDER)
        if gcs.is_remote(name):
            return cls(gcs.mirror(name, FIRST_FILES), bucket_path=name)
        if name and path.is_dir():
            return cls(path)
        if path.is_file():
            raise InputError(f"{name} is a file: name the {kind}'s folder")
        if not re.fullmatch(HUB_ID, name):
            others = f", a hub id nor {DEMO}" if kind == "model" else " nor a hub id"
            raise InputError(f"the {kind} {name!r} is neither a folder{others}")
        return cls(
            _download(name, revision, FIRST_FILES, ["config.json", MANIFEST], [ADAPTER_CONFIG]),
            name,
        )

    @property
    def origin(self) -> str:
        """The hub id, or the full path."""
        return self.hub_id or self.bucket_path or str(self.folder.resolve())

    def may_be(self, name: str) -> bool:
        """Whether this hub id or path could mean this model. A copy is known by its folder."""
        if (DEMO_FOLDER if name == DEMO else expanded(name)).resolve() == self.folder.resolve():
            return True
        origin, name = self.origin.lower(), name.lower().replace("\\", "/").rstrip("/")
        if self.hub_id and re.fullmatch(HUB_ID, name):
            return name == origin
        ours, theirs = (
            re.split("/|--", re.sub(r"/snapshots/\w+$", "", n))[-1] for n in (origin, name)
        )
        return ours == theirs

    def holds(self, *names: str) -> bool:
        """Whether it has any of the files. The first that it has is fetched."""
        for name in names:
            self.fetch([name])
            if (self.folder / name).is_file():
                return True
        return False

    def fetch(self, names: Sequence[str], spare: Sequence[str] = ()) -> None:
        """Downloads those of the files that a remote model has. Offline, `spare` ones may lack."""
        if self.hub_id:
            # With a file that it has, since the hub's client warns where no name matches.
            needed = [*names, *(name for name in FIRST_FILES if (self.folder / name).is_file())]
            _download(self.hub_id, self.folder.name, [*needed, *spare], needed)
        if self.bucket_path:
            gcs.mirror(self.bucket_path, [*names, *spare])


def _download(hub_id: str, revision: str | None, names: list[str], *offline: list[str]) -> Path:
    """Where the hub is out of reach, the cache need only hold one of the `offline` lists."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """Shows only on a terminal, and only if there is something to wait for."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "delay": 2, "disable": None})

    try:
        return Path(
            snapshot_download(hub_id, revision=revision, allow_patterns=names, tqdm_class=Bar)
        )
    except errors.GatedRepoError:
        raise InputError(
            f"{hub_id} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{hub_id} is not a folder, and the hub has no such model that you may read"
        ) from None
    except Exception as error:  # The client also passes on its HTTP library's own errors.
        if isinstance(error, errors.LocalEntryNotFoundError) and offline:
            return _download(hub_id, revision, *offline)
        reason = " ".join(str(error).split()) + advice_on_locks(error)
        raise InputError(f"{hub_id} is not a folder, and downloading it failed: {reason}") from None
