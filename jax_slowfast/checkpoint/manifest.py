"""The file that marks a converted checkpoint, and says what it holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object
from jax_slowfast.models.narrow.formats import INT8, Format

MANIFEST = "slowfast.json"
VERSIONS = (1, 2)
"""The first lists no formats: its weights are floats, or as `--quantize int8` makes them."""


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    """That of the published weights, with any adapter that was merged into them."""
    quantize: str | None
    formats: Mapping[str, Format] = field(default_factory=dict)
    """Of the narrow tensors, by their published names."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (folder / MANIFEST).exists():
            return None
        entries = read_json_object(folder / MANIFEST)
        version, quantize = entries.get("format_version"), entries.get("quantize")
        if version is None:
            raise InputError(f"{folder / MANIFEST} is damaged: it has no format_version")
        if version not in VERSIONS or (version == 1 and quantize not in (INT8.name, None)):
            raise InputError(
                f"{folder} has format version {version} with quantize {quantize}, and this release "
                "reads version 1 with int8 or none, and version 2: upgrade jax_slowfast"
            )
        try:
            listed = entries["formats"] if version > 1 else {}
            formats = {name: Format(**fields) for name, fields in listed.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{folder / MANIFEST} is damaged: it has no valid formats") from None
        return cls(str(entries.get("fingerprint")), quantize, formats)

    def write(self, folder: Path) -> None:
        entries = {"format_version": 1, "fingerprint": self.fingerprint, "quantize": self.quantize}
        if self.formats:
            formats = {name: vars(format) for name, format in self.formats.items()}
            entries |= {"format_version": 2, "formats": formats}
        (folder / MANIFEST).write_text(json.dumps(entries, indent=2) + "\n")
