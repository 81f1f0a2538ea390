"""Config files, and the presets that ship as such files."""

from importlib.resources import files
from pathlib import Path

from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.settings import Settings
from jax_slowfast.textfiles import read_json_object

FORMAT_VERSION = 1


def presets() -> dict[str, Path]:
    folder = Path(str(files("jax_slowfast.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def load_settings(name: str) -> Settings:
    """The settings of a shipped preset, or of a JSON file that holds fields of `Settings`."""
    known = presets()
    path = known.get(name, Path(name).expanduser())
    if not path.exists():
        raise InputError(
            f"the config {name!r} is neither a file nor a preset ({', '.join(known)})"
            + suggestion(name, known)
        )
    entries = read_json_object(path)
    entries.pop("description", None)
    version = entries.pop("format_version", FORMAT_VERSION)
    try:
        if version != FORMAT_VERSION:
            raise InputError(
                f"format_version is {version!r}, and this release reads {FORMAT_VERSION}"
            )
        return Settings().override(entries)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
