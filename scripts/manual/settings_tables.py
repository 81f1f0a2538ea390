"""Writes the tables of docs/settings.md from the code. A test fails if they are out of date."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.registry import CACHES, OPTIONS, SAMPLERS, Names, Option
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.errors import InputError
from jax_slowfast.models.families import FAMILIES
from jax_slowfast.models.interface import Conventions

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
KINDS = {
    "LLaDA, Dream, ModernBERT, `mdlm`": "llada",
    "LLaDA2, SDAR, `bd3lm`": "sdar",
    "Nemotron": "nemotron_labs_diffusion",
    "Llama, Qwen": "llama",
    "DiffusionGemma": "diffusion_gemma",
}
"""The models that decode alike, and the family that stands for them."""
FEATURES: dict[str, Any] = {
    "block_length": 8,
    "suffix_window": 8,
    "confidence": "margin",
    "defer_repeats": True,
    "speculate": 2,
    "cfg_scale": 1,
    "temperature": 1,
    "ban": ["a"],
    "regex": "a",
    "processor": lambda logits, *_: logits,
}


def all_settings() -> Iterator[list[str]]:
    preset = load_settings("default").given
    yield ["setting", "goes with", "values", "default", "in the preset `default`", "meaning"]
    kinds = [None, "sampler", "cache"]
    for name, option in sorted(OPTIONS.items(), key=lambda item: kinds.index(item[1].kind)):
        meaning, _, default = option.help.partition(" (default: ")
        owners = f"{option.kind} {_names(option.owners)}" if option.kind else ""
        yield [
            f"`{name}`",
            f"`{option.needs}`" if option.needs else owners,
            _values(option),
            default.removesuffix(")") or _shown(option.default),
            _shown(preset.get(name)),
            meaning[0].upper() + meaning[1:],
        ]


def by_model() -> Iterator[list[str]]:
    models = [*map(_conventions, KINDS.values())]
    yield ["", *KINDS]
    for registry in (SAMPLERS, CACHES):
        for name in registry.classes:
            cells = (_cell(model, registry.kind, name) for model in models)
            yield [f"{registry.kind} `{name}`", *cells]
    for name, value in FEATURES.items():
        yield [f"`{name}`", *(_cell(model, name, value) for model in models)]
    decoders = [resolve(Settings(), model).decoder for model in models]
    cells = (_works(way.check_context, has_prompt=True, has_suffix=True) for way in decoders)
    yield ["A request's `suffix`", *cells]


def updated(page: str) -> str:
    """The page with each table anew, under the comment that names it."""
    for table in (all_settings, by_model):
        header, *rows = table()
        lines = [_line(header), "|---" * len(header) + "|", *map(_line, rows)]
        marker = f"<!-- {table.__name__} -->\n"
        before, _, after = page.partition(marker)
        page = before + marker + "\n".join(lines) + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return page


def _conventions(model_type: str) -> Conventions:
    family = FAMILIES[model_type]
    blocks = {"block_length": 32} if family.causality and model_type != "llama" else {}
    return Conventions(
        mask_id=0 if family.has_mask else 1,
        vocab_size=1,
        causality=family.causality,
        defaults={**family.defaults, **blocks},
        preset={} if family.causality else load_settings("default").given,
    )


def _cell(model: Conventions, name: str, value: Any) -> str:
    if resolve(Settings(), model).values[name] == value:
        return "default"
    return _works(resolve, Settings(**{name: value}), model)


def _works(check: Callable[..., Any], *arguments: Any, **keywords: Any) -> str:
    try:
        check(*arguments, **keywords)
    except InputError:
        return "no"
    return "yes"


def _values(option: Option) -> str:
    values = option.values
    if isinstance(values, Names):
        return _names(values.registry.classes) or "a registered name"
    if values.item:
        return f"a list of `{values.item}`"
    if values.metavar:
        return f"`{values.metavar}`"
    return str(values) if values.kind else _names(values.words)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _shown(value: Any) -> str:
    return "" if value is None else str(value).lower()


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
