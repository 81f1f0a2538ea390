"""Reads how a published checkpoint says that it is quantized, and refuses what cannot be read."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from jax_slowfast.checkpoint.published import FLOATS, Listing, unreadable
from jax_slowfast.checkpoint.quantized.layouts import SCALE, SCALE_TYPES, Layout
from jax_slowfast.checkpoint.source import MODELOPT_CONFIG, Source
from jax_slowfast.checkpoint.tensors import Shape, is_stack, members
from jax_slowfast.config.values import COUNT
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.narrow.formats import E4M3, FORMATS, Format

KEY = "quantization_config"
NVFP4 = Layout(FORMATS["nvfp4"], (1, 16), second_scale="_scale_2")
MODELOPT = {"NVFP4": NVFP4, "W4A16_NVFP4": NVFP4, "FP8": Layout(FORMATS["fp8"], (None, None))}
CODES: dict[tuple[str, str, int], Any] = {
    ("float-quantized", "float", 8): E4M3,
    ("naive-quantized", "float", 8): E4M3,
    ("pack-quantized", "int", 4): "int4",
    ("pack-quantized", "int", 8): "int8",
    ("nvfp4-pack-quantized", "float", 4): "e2m1",
}
"""By compressed-tensors' format, type and number of bits."""
PATTERN_SECONDS = 5


class Scheme(NamedTuple):
    layout: Layout
    targets: Sequence[str] = ()
    """The modules that have it, which matters only where there are several."""


def schemes_of(config: ConfigFile, source: Source) -> list[Scheme]:
    """There are none for a float checkpoint."""
    if (section := config.section(KEY)).entries:
        if (method := section.text("quant_method")) == "compressed-tensors":
            return _compressed_tensors(section)
        if method == "modelopt":
            return _modelopt(section)
        raise unreadable(f"config.json has {KEY}" + (f" for {method}" if method else ""))
    if config.entries.get("quantization"):
        raise unreadable("config.json has quantization, as MLX writes it")
    if (path := source.folder / MODELOPT_CONFIG).is_file():
        return _modelopt(ConfigFile(read_json_object(path), path.name).section("quantization"))
    return []


def _modelopt(section: ConfigFile) -> list[Scheme]:
    if (layout := MODELOPT.get(str(section.text("quant_algo")))) is None:
        raise _refusal(section, "quant_algo")
    if layout is NVFP4:
        section.require("group_size", 16, default=16)
    return [Scheme(layout)]


def _compressed_tensors(section: ConfigFile) -> list[Scheme]:
    for key in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        if section.entries.get(key):
            raise unreadable(f"config.json has a {key}, so the weights are rotated or sparse")
    if section.text("format") not in {None, "mixed-precision", *(key[0] for key in CODES)}:
        raise _refusal(section, "format")
    groups, schemes = section.section("config_groups"), []
    for group in map(groups.section, groups.entries):
        targets = group.entries.get("targets") or []
        if not (isinstance(targets, list) and all(isinstance(each, str) for each in targets)):
            raise InputError(f"targets in config.json must be a list of names, not {targets!r}")
        if (weights := group.section("weights")).entries:
            name = str(group.text("format") or section.text("format"))
            schemes.append(Scheme(_layout(name, weights), targets))
    return schemes


def _layout(name: str, weights: ConfigFile) -> Layout:
    kind, bits = weights.text("type") or "int", weights.size("num_bits", 8)
    if (codes := CODES.get((name, kind, bits))) is None:
        raise unreadable(f"its format is {name}, with {bits} bits of {kind}")
    if weights.entries.get("actorder") not in (None, False, "weight", "static"):
        raise _refusal(weights, "actorder")
    has_zero_points, is_whole = not weights.flag("symmetric", True), kind == "int"
    if has_zero_points and not is_whole:
        raise _refusal(weights, "symmetric")
    if codes == "e2m1":
        weights.require("group_size", 16, default=16)
        return Layout(replace(NVFP4.format, scale="over"), NVFP4.block, "_packed", "_global_scale")

    block: tuple[int | None, int | None]
    strategy, structure = weights.text("strategy"), weights.entries.get("block_structure")
    if strategy == "channel":
        block = 1, None
    elif strategy == "group":
        block = 1, COUNT.check("group_size in config.json", weights.entries.get("group_size"))
    elif is_whole or strategy not in ("tensor", "block"):
        raise _refusal(weights, "strategy")
    elif strategy == "tensor":
        block = None, None
    elif isinstance(structure, list) and len(structure) == 2:
        rows, columns = (COUNT.check("block_structure in config.json", n) for n in structure)
        block = rows, columns
    else:
        raise _refusal(weights, "block_structure")
    is_grouped = block[1] or has_zero_points
    format = Format(codes, None if is_grouped else "times", zero_points=has_zero_points)
    return Layout(format, block, "_packed" if is_whole else "")


def _refusal(section: ConfigFile, key: str) -> InputError:
    return unreadable(f"{key} in {section.file} is {json.dumps(section.entries.get(key))}")


def layouts_of(
    schemes: Sequence[Scheme], listing: Listing, matrices: Mapping[str, Shape]
) -> dict[str, Layout]:
    """Of those matrices that are stored with scales. It fetches at most a shard for each scheme."""
    typed: dict[Layout, Layout] = {}
    layouts = {}
    for name, shape in matrices.items():
        names = members(name, shape[0]) if is_stack(name) else [name]
        layout, *others = {_choose(schemes, n) if n + SCALE in listing else None for n in names}
        if others:
            raise unreadable(f"the experts {name} are not all quantized alike")
        if layout is None:
            continue
        if layout not in typed:
            typed[layout] = _with_scale_type(layout, listing, names[0] + SCALE)
        group = layout.block[1] if layout.format.codes != E4M3 else None
        if shape[-1] % (group or 1) or shape[-1] * layout.format.bits % 8:
            raise unreadable(f"the {shape[-1]} columns of {name} make no whole groups or bytes")
        layouts[name] = typed[layout]
    return layouts


def _with_scale_type(layout: Layout, listing: Listing, name: str) -> Layout:
    """Group scales weigh enough to keep their own float type, which no config gives."""
    if layout.format.scale:
        return layout
    if (dtype := listing.dtype(name)) not in FLOATS:
        raise unreadable(f"the tensor {name} is {dtype}")
    return replace(layout, format=replace(layout.format, group_type=SCALE_TYPES[dtype]))


def _choose(schemes: Sequence[Scheme], name: str) -> Layout:
    """A module's own name goes before a pattern, and that before its class."""
    if len(schemes) == 1:
        return schemes[0].layout
    module = name.removesuffix(".weight")
    for fits in (module.__eq__, lambda target: _matches(target, module), "Linear".__eq__):
        if found := [scheme for scheme in schemes if any(map(fits, scheme.targets))]:
            return found[0].layout
    raise unreadable(f"{module} has scales, and no group in config.json has it as a target")


def _matches(target: str, module: str) -> bool:
    try:
        return target[:3] == "re:" and bool(
            regex.match(target[3:], module, timeout=PATTERN_SECONDS)
        )
    except (regex.error, TimeoutError) as error:
        raise InputError(f"the target {target!r} in config.json cannot be used: {error}") from None
