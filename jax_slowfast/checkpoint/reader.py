"""Opens a checkpoint of any supported family, cheap parts first, so that errors come early."""

import copy
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jax_slowfast.checkpoint.adapters.config import Adapter
from jax_slowfast.checkpoint.adapters.merging import Changes, MergedTensors
from jax_slowfast.checkpoint.manifest import MANIFEST, Manifest
from jax_slowfast.checkpoint.network import NetworkTensors
from jax_slowfast.checkpoint.published import INDEX, SINGLE, Listing, PublishedTensors, unreadable
from jax_slowfast.checkpoint.quantized.config import Scheme, layouts_of, schemes_of
from jax_slowfast.checkpoint.quantized.layouts import Layout, UnpackedTensors, formats_of
from jax_slowfast.checkpoint.quantized.rounding import RoundedTensors
from jax_slowfast.checkpoint.source import ADAPTER_CONFIG, Source
from jax_slowfast.checkpoint.tensors import Tensors, check_shapes, load, place, some
from jax_slowfast.checkpoint.tokenizer import (
    SPARE_FILES,
    TEMPLATE,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Tokenizer,
    read_template,
)
from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.settings import Settings
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.families import (
    VARIANT_KEY,
    check_variant,
    family_of,
    own_variants,
    variant_named,
)
from jax_slowfast.models.families.base import Family
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.narrow.formats import ROUNDINGS, Format
from jax_slowfast.models.transformer import Transformer, abstract_model

GENERATION_CONFIG = "generation_config.json"

log = logging.getLogger(__name__)


class Checkpoint:
    """A hub id, a published folder, a converted checkpoint or `demo`. None of it is ever run.

    An adapter may be given beside its base, or alone in its place. `chat` uses the chat
    template even where its markers are not tokens. `variant` tells siblings with the same files
    apart, where their name does not.
    """

    def __init__(
        self,
        name: str,
        *,
        quantize: str | None = None,
        adapter: str | None = None,
        chat: bool = False,
        variant: str | None = None,
    ) -> None:
        if quantize not in (*ROUNDINGS, None):
            raise InputError(f"quantize must be {' or '.join(ROUNDINGS)}, not {quantize!r}")
        if name.lower().endswith(".gguf"):
            raise unreadable(f"{name} is GGUF")
        self.name, self.source, self._adapter = _find(name, adapter)
        self.adapter = self._adapter.name if self._adapter else None
        self._sources = [self.source, self._adapter.source] if self._adapter else [self.source]
        if not (self.source.folder / "config.json").is_file():
            if "gguf" in self.name.lower() or any(self.source.folder.glob("*.gguf")):
                raise unreadable(f"{self.name} is GGUF")
            raise InputError(f"{self.name} is not a checkpoint: it has no config.json")
        self.config = ConfigFile(read_json_object(self.source.folder / "config.json"))
        self._chat = chat
        self._manifest = Manifest.read(self.source.folder)
        schemes = [] if self._manifest else schemes_of(self.config, self.source)
        self.family, self.variant = self._choose_family(variant)
        description = self.family.describe(self.config)
        lengths = {"block_length": description.block_length} if description.block_length else {}
        self.defaults = {**self.family.defaults, **self._published_settings(), **lengths}
        """Its authors' settings."""
        by_token = self.family.causality and self.family.causality.by_token
        architecture = replace(
            description.architecture,
            shifted=self.family.shifted,
            causal_block=1 if by_token else self.defaults.get("block_length"),
        )
        self.placements = place(abstract_model(architecture), self.family.tensor_names)
        self._float_shapes = {name: shape for name, (shape, _) in self.placements.items()}
        self._layouts = self._find_layouts(schemes)
        self.formats = self._choose_formats(architecture, quantize)
        """Of the narrow matrices, by their published names."""
        if self.formats:
            architecture = replace(architecture, formats=self._formats_by_path())
            self.placements = place(abstract_model(architecture), self.family.tensor_names)
        self.description = replace(description, architecture=architecture)
        self._changes = self._fit(self._adapter) if self._adapter else None
        self.in_memory: NetworkTensors | None = None
        """Weights that stand in for the stored ones."""

    def with_network(self, network: Transformer) -> "Checkpoint":
        _ = self.tokenizer  # Read once, for all the copies to share.
        other = copy.copy(self)
        other.in_memory = NetworkTensors(network, self.description.architecture, self.placements)
        return other

    @property
    def title(self) -> str:
        return f"{self.name} + {self.adapter}" if self.adapter else self.name

    @cached_property
    def tokenizer_folder(self) -> Path:
        source = self._tokenizer_source
        spare = SPARE_FILES if source.holds("tokenizer.json") else []
        source.fetch([name for name in TOKENIZER_FILES if name not in spare], spare)
        return source.folder

    @cached_property
    def _tokenizer_source(self) -> Source:
        """An adapter's own, if it has one, since tuning may add a mask token."""
        if self._adapter and self._adapter.source.holds(*VOCABULARY_FILES):
            return self._adapter.source
        return self.source

    @cached_property
    def _borrowed_template(self) -> str | None:
        """The adapter's template, or else the base's, where the tokenizer in use has another."""
        if not self._adapter:
            return None
        template = read_template(self._adapter.source) or read_template(self.source)
        return None if template == read_template(self._tokenizer_source) else template

    @property
    def has_template_file(self) -> bool:
        """True of a model that was saved anew, and so may have been tuned."""
        return TEMPLATE in self.tokenizer_files()

    def tokenizer_files(self) -> dict[str, bytes]:
        paths = (self.tokenizer_folder / name for name in TOKENIZER_FILES)
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if self._borrowed_template:
            files[TEMPLATE] = self._borrowed_template.encode()
        return files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        end_ids: tuple[int, ...] = ()
        if path := self.generation_config:
            end_ids = ConfigFile(read_json_object(path), path.name).token_ids("eos_token_id")
        return Tokenizer(
            self.tokenizer_folder,
            self.description,
            self.family,
            self._borrowed_template,
            generation_end_ids=end_ids,
            chat=self._chat,
        )

    @cached_property
    def generation_config(self) -> Path | None:
        """The adapter's, or else the base's. Most families read only its end tokens."""
        for source in reversed(self._sources):
            if source.holds(GENERATION_CONFIG):
                return source.folder / GENERATION_CONFIG
        return None

    @property
    def tensors(self) -> Tensors:
        return self.in_memory or self.stored

    @cached_property
    def stored(self) -> Tensors:
        """The stored tensors, checked to be just those that the config calls for."""
        tensors: Tensors
        if self._manifest:
            # Orbax is slow to import.
            from jax_slowfast.checkpoint.converted import ConvertedTensors

            tensors = ConvertedTensors(self.source, self._manifest)
        elif self._layouts:
            tensors = UnpackedTensors(self.source, self._float_shapes, self.family, self._layouts)
        else:
            tensors = PublishedTensors(self.source, self._float_shapes, self.family)
        if self._changes:
            tensors = MergedTensors(tensors, self._changes)
        if self.quantize != self._stored_quantize:
            tensors = RoundedTensors(tensors, self.formats)
        check_shapes(tensors.shapes, {name: shape for name, (shape, _) in self.placements.items()})
        return tensors

    @cached_property
    def conventions(self) -> Conventions:
        sizes = self.description.architecture
        return Conventions(
            mask_id=self.tokenizer.mask_id,
            end_ids=self.tokenizer.end_ids,
            shifted=self.family.shifted,
            rules=self.family.rules,
            tempered_confidence=self.family.tempered_confidence,
            causality=self.family.causality,
            strict_threshold=self.family.strict_threshold,
            defaults=self.defaults,
            preset={} if "sampler" in self.defaults else load_settings("default").given,
            vocab_size=sizes.vocab_size,
            signal_width=sizes.width if sizes.self_conditioning else 0,
            tokens_for=self.tokenizer.tokens_for,
        )

    def fingerprint(self) -> str:
        """The same for a checkpoint and its conversion. It covers the chat template too."""
        identity: list[object] = [self.config.entries, self.tensors.fingerprint(), self.quantize]
        # Only where they change something, so that stored fingerprints hold.
        identity += filter(None, [self.tokenizer.further_end_ids, self.tokenizer.chat_is_forced])
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        for content in self.tokenizer_files().values():
            digest.update(content)
        return digest.hexdigest()

    def load(self, shapes: Sequence[Transformer]) -> list[Transformer]:
        """Fills each of these abstract, sharded models with the weights."""
        return load(self.tensors, self.placements, shapes)

    @property
    def _matrices(self) -> dict[str, list[str]]:
        """The paths of the dense layers that each tensor holds. Only those can be narrow."""
        return {
            name: [path.removesuffix(".weight") for path in paths]
            for name, (_, paths) in self.placements.items()
            if len(self._float_shapes.get(name, ())) > 1 and "embedding" not in paths
        }

    def _find_layouts(self, schemes: Sequence[Scheme]) -> dict[str, Layout]:
        if not schemes:
            return {}
        shapes = {name: self._float_shapes[name] for name in self._matrices}
        return layouts_of(schemes, Listing(self.source), shapes)

    def _choose_formats(self, floats: Architecture, asked: str | None) -> Mapping[str, Format]:
        """Those that are stored, or else those that `asked` rounds to. It sets `quantize`."""
        if self._manifest:
            formats, stored = self._manifest.formats, self._manifest.quantize
            if unknown := formats.keys() - self._matrices.keys():
                raise InputError(f"config.json has no use for {MANIFEST}'s {some(unknown)}")
        else:
            formats = formats_of(self._layouts, self._float_shapes)
            stored = "+".join(sorted({format.name for format in formats.values()})) or None
        if asked and stored not in (asked, None):
            raise InputError(f"{self.name} is already {stored}, so it cannot be rounded to {asked}")
        self._stored_quantize, self.quantize = stored, stored or asked
        if formats or self.quantize not in ROUNDINGS:
            return formats
        rounded = floats.narrowed(self.quantize)
        return {
            name: format.fitted(self._float_shapes[name][-1])
            for name, paths in self._matrices.items()
            if (format := rounded.format_of(paths[0]))
        }

    def _formats_by_path(self) -> tuple[tuple[str, Format], ...]:
        found: dict[Format, list[str]] = {}
        for name, paths in self._matrices.items():
            if name in self.formats:
                found.setdefault(self.formats[name], []).extend(map(re.escape, paths))
        return tuple(("|".join(paths), format) for format, paths in found.items())

    def _published_settings(self) -> Mapping[str, Any]:
        if not ((read := self.family.published_settings) and (path := self.generation_config)):
            return {}
        settings = read(ConfigFile(read_json_object(path), path.name))
        try:
            return Settings(**settings).given
        except InputError as error:
            raise InputError(f"{path} has a value that cannot be used: {error}") from None

    def _choose_family(self, asked: str | None) -> tuple[Family, str | None]:
        """The config notes an unusual variant, so that fingerprints hold it."""
        family = family_of(self.config)
        name = asked or self._own_variant(family)
        if name is not None:
            check_variant(family, name)
        unusual = family.variants.get(str(name))
        entries = {k: v for k, v in self.config.entries.items() if k != VARIANT_KEY}
        self.config = ConfigFile(entries | ({VARIANT_KEY: name} if unusual else {}))
        return unusual or family, name

    def _own_variant(self, family: Family) -> str | None:
        """By the config, or else by name. Where neither tells, the attention is never guessed."""
        if not family.variants:
            return None
        origins, recorded = [s.origin for s in self._sources], self.config.text(VARIANT_KEY)
        usual = next(name for name, sibling in family.variants.items() if sibling is None)
        if all(
            other.causality == family.causality for other in filter(None, family.variants.values())
        ):
            if not (name := recorded or variant_named(family, origins)) and not self._manifest:
                log.warning("%s runs with %s's defaults; --variant chooses", self.name, usual)
            return name

        named = [own_variants(family, origin) for origin in origins]
        if recorded or (self._manifest and len(named[0]) > 1):
            named[0] = {recorded or usual}
        # Conversions before 0.3.0 recorded only an unusual variant.
        said = set[str]().union(*named) or ({usual} if self._manifest else set())
        if len(said) != 1:
            cause = "and its adapter disagree" if said else "says neither by files nor by name"
            cause = "has a name that leaves open" if max(map(len, named)) > 1 else cause
            flags = " or ".join(f"--variant {name}" for name in family.variants)
            raise InputError(f"{self.name} {cause} whether attention is block-causal: give {flags}")
        return said.pop()

    def _fit(self, adapter: Adapter) -> Changes:
        if (name := self.family.draft_adapter) and name in adapter.source.origin:
            raise InputError(f"{name} serves the drafts alone, and merging it would change answers")
        if self._stored_quantize:
            raise InputError(
                f"{self.name} is already rounded to {self._stored_quantize}, and an adapter must "
                "be merged before that: start from the checkpoint that it was made from"
            )
        try:
            changes = Changes(adapter, self._float_shapes, self.family)
        except InputError as error:
            if (base := adapter.base) in (None, self.name):
                raise
            raise InputError(
                f"{error} (the model is {self.name}, and the adapter names {base})"
            ) from None
        if adapter.base and not self.source.may_be(adapter.base):
            log.warning(
                "the adapter was trained on %s, and is merged into %s: unless those have the same "
                "weights, its answers will differ from those that it was trained for",
                adapter.base,
                self.name,
            )
        return changes


def _find(name: str, adapter_name: str | None) -> tuple[str, Source, Adapter | None]:
    """The base's name and files, and the adapter."""
    source = Source.find(name)
    if not _is_adapter(source):
        if adapter_name is None:
            return name, source, None
        return name, source, Adapter(adapter_name, Source.find(adapter_name, kind="adapter"))
    if adapter_name is not None:
        raise InputError(f"{name} is itself an adapter: convert it first, to put another on top")

    adapter = Adapter(name, source)
    base, advice = adapter.base, f"name the base as the model, with --adapter {name}"
    if base is None:
        raise InputError(f"{name} is an adapter with no base_model_name_or_path: {advice}")
    try:
        source = Source.find(base, revision=adapter.revision)
    except InputError as error:
        raise InputError(
            f"{name} is an adapter whose base is missing ({error}): {advice}"
        ) from None
    if _is_adapter(source):
        raise InputError(f"{name} is an adapter of {base}, which is one too: {advice}")
    return base, source, adapter


def _is_adapter(source: Source) -> bool:
    """An adapter may keep a copy of config.json, and a merged model one of the adapter's config."""
    return (source.folder / ADAPTER_CONFIG).is_file() and not source.holds(MANIFEST, INDEX, SINGLE)
