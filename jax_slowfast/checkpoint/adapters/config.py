"""A PEFT adapter, and what its adapter_config.json says, with the defaults of peft's own code."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jax_slowfast.checkpoint.source import ADAPTER_CONFIG, Source
from jax_slowfast.config.values import Values
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object
from jax_slowfast.models.families.config_file import ConfigFile

REFUSED = (
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
)
VARIANT = re.compile(r"use_\w+|\w+_config")
"""How peft names the switches for its variants of LoRA, of which each release has more."""
MERGEABLE_VARIANTS = ("use_rslora", "use_dora", "eva_config", "runtime_config")
PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
"""Values of init_lora_weights. Others, such as PiSSA, rewrite the base weights before training."""


class Adapter:
    def __init__(self, name: str, source: Source) -> None:
        self.name, self.source = name, source
        if not (path := source.folder / ADAPTER_CONFIG).is_file():
            raise InputError(f"{name} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
        config = self._config = ConfigFile(read_json_object(path), path.name)
        config.require("peft_type", "LORA", default=None)
        for key, value in config.entries.items():
            variant = VARIANT.fullmatch(key) and key not in MERGEABLE_VARIANTS
            other_start = key == "init_lora_weights" and value not in PLAIN_STARTS
            if other_start or (value and (variant or key in REFUSED)):
                raise InputError(
                    f"{key} in {path.name} is {json.dumps(value)[:60]}, which is not supported"
                )
        self.base, self.revision = config.text("base_model_name_or_path"), config.text("revision")
        self.dora, self._rslora = config.flag("use_dora", False), config.flag("use_rslora", False)
        self._rank, self._alpha = config.size("r", 8), config.number("lora_alpha", 8)
        self._ranks = self._patterns("rank_pattern", Values(int, 1))
        self._alphas = self._patterns("alpha_pattern", Values(float))
        self.saved_modules = config.entries.get("modules_to_save") or []
        if not isinstance(self.saved_modules, list):
            raise InputError(f"modules_to_save in {path.name} must be a list of names")

    def rank(self, module: str) -> int:
        return _first_match(self._ranks, module, self._rank)

    def scale(self, module: str) -> float:
        alpha = _first_match(self._alphas, module, self._alpha)
        return alpha / self.rank(module) ** (0.5 if self._rslora else 1)

    def _patterns(self, key: str, values: Values) -> dict[re.Pattern[str], Any]:
        """Each matches a module's whole name, or all of it after a dot."""
        patterns = {}
        for pattern, value in self._config.section(key).entries.items():
            where = f"{pattern!r} in the {key} of {self._config.file}"
            try:
                patterns[re.compile(rf"(.*\.)?({pattern})")] = values.check(where, value)
            except re.error as error:
                raise InputError(f"{where} is not a regular expression: {error.msg}") from None
        return patterns


def _first_match(patterns: Mapping[re.Pattern[str], Any], module: str, default: Any) -> Any:
    return next((value for rule, value in patterns.items() if rule.fullmatch(module)), default)
