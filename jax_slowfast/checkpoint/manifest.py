"""The file that marks a converted checkpoint, and says what it holds."""

import json
from dataclasses import dataclass
from pathlib import Path

from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object

MANIFEST = "slowfast.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    """That of the published weights, with any adapter that was merged into them."""
    quantize: str | None

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (folder / MANIFEST).exists():
            return None
        entries = read_json_object(folder / MANIFEST)
        version, quantize = entries.get("format_version"), entries.get("quantize")
        if version is None:
            raise InputError(f"{folder / MANIFEST} is damaged: it has no format_version")
        if version != FORMAT_VERSION or quantize not in ("int8", None):
            raise InputError(
                f"{folder} has format version {version} with quantize {quantize}, and this release "
                f"reads version {FORMAT_VERSION} with int8 or none: upgrade jax_slowfast"
            )
        return cls(str(entries.get("fingerprint")), quantize)

    def write(self, folder: Path) -> None:
        entries = {"format_version": FORMAT_VERSION, **vars(self)}
        (folder / MANIFEST).write_text(json.dumps(entries, indent=2) + "\n")
