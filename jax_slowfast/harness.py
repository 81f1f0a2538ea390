"""The model for lm-evaluation-harness. Importing this registers it there as `slowfast`."""

import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  The harness's own names load only into an empty registry.
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook
from lm_eval.api.registry import register_model
from tqdm import tqdm

from jax_slowfast.checkpoint.own import open_checkpoint
from jax_slowfast.config.plugins import load_plugin
from jax_slowfast.config.presets import chosen_settings
from jax_slowfast.config.values import COUNT
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.text_model import TextModel
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.requests import (
    DRAWS,
    NO_ROLLING,
    RequestBuilder,
    response_of,
    settings_for,
)

COUNTS = "slowfast problems"
"""The response cache's key for the counts that go with its answers."""


@register_model("slowfast")
class SlowFastLM(LM):
    """Any supported model. `settings` go on top of `config`, and are named as in its file."""

    def __init__(
        self,
        pretrained: str | TextModel = "demo",
        *,
        adapter: str | None = None,
        config: str | None = None,
        dtype: str | None = None,
        quantize: str | None = None,
        mesh: str | None = None,
        context_length: int | None = None,
        batch_size: int | str | None = None,
        bos: bool = False,
        chat: bool = False,
        variant: str | None = None,
        draws: int = DRAWS,
        plugin: str | os.PathLike[str] | Sequence[str] = (),
        **settings: Any,
    ) -> None:
        super().__init__()
        # The harness passes these to every model. Here the mesh and the memory decide.
        for name in ("device", "max_batch_size"):
            settings.pop(name, None)
        automatic = batch_size is None or str(batch_size).startswith("auto")
        for name_or_path in [plugin] if isinstance(plugin, str | os.PathLike) else plugin:
            load_plugin(name_or_path)
        if isinstance(pretrained, TextModel):
            loading = adapter, dtype, quantize, mesh, context_length, chat, variant
            if any(loading) or not automatic:
                raise InputError("a TextModel has its weights and devices: give those to load")
            self._generator = pretrained._generator
        else:
            self._generator = Generator(
                open_checkpoint(
                    pretrained, quantize=quantize, adapter=adapter, chat=chat, variant=variant
                ),
                dtype=dtype,
                mesh=mesh,
                context_length=context_length,
                batch_size=None if automatic else int(str(batch_size)),
            )
        self._settings = resolve(
            chosen_settings(config, settings), self._generator.checkpoint.conventions
        )
        self._settings.refuse_n()
        self._tokenizer = self._generator.checkpoint.tokenizer
        draws = COUNT.check("draws", draws)
        self._builder = RequestBuilder(self._tokenizer, bos, draws)
        self._empty_answers = 0

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        return self._answer(requests, "generate_until")

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        return self._answer(requests, "loglikelihood")

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        raise InputError(NO_ROLLING)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._builder.chat(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.backend.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return self._generator.checkpoint.title.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """What the harness adds to the `config` of its results."""
        # A request that fails ends the run, so a run that has results has no errors.
        return {**self._identity(), "errors": 0, "empty_answers": self._empty_answers}

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """Ties a response cache to this model and its settings, which the harness's keys omit."""
        identity = hashlib.sha256(json.dumps(self._identity()).encode()).hexdigest()
        if (stored := cache_hook.dbdict) is not None:
            if stored.get("slowfast", "other" if stored else identity) != identity:
                raise InputError(
                    "the response cache holds answers of another model or other settings: "
                    "give use_cache another path"
                )
            stored["slowfast"] = identity
            counts = stored.get(COUNTS, {})
            if counts.get("errors"):  # Releases before 0.3.0 stored a blank for a failed request.
                for key in [k for k, v in stored.items() if v in ("", (-math.inf, False))]:
                    del stored[key]
                stored[COUNTS] = counts = {}
            self._empty_answers = counts.get("empty_answers", 0)
        super().set_cache_hook(cache_hook)

    def _count_empty_answer(self) -> None:
        self._empty_answers += 1
        if self.cache_hook.dbdict is not None:
            self.cache_hook.dbdict[COUNTS] = {"empty_answers": self._empty_answers}

    def _identity(self) -> dict[str, Any]:
        self._generator.follow_network()
        checkpoint, code = self._generator.checkpoint, [*self._settings.plugins.values()]
        return {
            "fingerprint": checkpoint.fingerprint(),
            "dtype": self._generator.dtype,
            "context_length": self._generator.context_length,
            "bos": self._builder.bos,
            "draws": self._builder.draws,
            "settings": self._settings.in_force(),
            **({"plugins": code} if code else {}),
        }

    def _answer(self, instances: Sequence[Instance], method: str) -> list[Any]:
        generates = method == "generate_until"
        requests: list[Any] = self._builder.requests(instances)
        groups = defaultdict(list)
        for index, instance in enumerate(instances):
            settings = settings_for(instance, self._settings.said, self._settings.conventions)
            groups[settings].append(index)
        responses: list[Any] = [None] * len(instances)
        with tqdm(total=len(instances), desc=method, disable=None) as bar:
            for settings, indices in groups.items():
                group = [requests[index] for index in indices]
                for result in (
                    self._generator.generate_many(group, settings, raw=True)
                    if generates
                    else self._generator.score_many(group, settings)
                ):
                    bar.update()
                    index = indices[result.index]
                    if result.error:  # The harness has no way to mark it, and would score a blank.
                        error = InputError(f"the request {result.id} failed: {result.error}")
                        error.code = result.error_code
                        raise error
                    responses[index] = response_of(vars(result))
                    if generates and not result.text.strip():
                        self._count_empty_answer()
                    self.cache_hook.add_partial(method, instances[index].args, responses[index])
        return responses
