"""Converts the harness's requests to the engine's, and the results back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding.resolve import shortened
from jax_slowfast.engine.request import Continuation, Request
from jax_slowfast.models.interface import Conventions

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance

DRAWS = 128
NO_ROLLING = (
    "rolling likelihood, which perplexity tasks need, is not supported: "
    "a masked diffusion model gives no exact probability for the next token, "
    "and a causal one is scored on continuations alone"
)


@dataclass(frozen=True)
class RequestBuilder:
    tokenizer: Tokenizer
    bos: bool
    draws: int

    def chat(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.render_chat(messages, new_turn=add_generation_prompt)

    def requests(self, instances: Iterable[Instance]) -> list[Request]:
        """Each has an id of its own, so that a repeated one makes other random draws."""
        seen: Counter[str] = Counter()
        requests: list[Request] = []
        for instance in instances:
            name = f"{instance.task_name}/{instance.doc_id}/{instance.idx}"
            row_id = f"{name}/{seen[name]}"
            seen[name] += 1
            context, asked = instance.args
            prompt = self.tokenizer.with_bos(context) if self.bos else context
            if instance.request_type == "generate_until":
                requests.append(Request(prompt, id=row_id, stop=asked.get("until") or ()))
            else:
                requests.append(Continuation(prompt, id=row_id, text=asked, draws=self.draws))
        return requests


def settings_for(instance: Instance, settings: Settings, conventions: Conventions) -> Settings:
    """A task may shorten the response, and may ask for sampling, but cannot turn sampling off."""
    if instance.request_type != "generate_until":
        return settings.override({"n": None})
    from lm_eval.models.utils import normalize_gen_kwargs

    given = {name: value for name, value in instance.args[1].items() if value is not None}
    options: Any = normalize_gen_kwargs(given, LONGEST)
    changes = {}
    if options["do_sample"] and (temperature := float(options.get("temperature", 1))):
        changes["temperature"] = temperature
        changes |= {key: options[key] for key in ("top_k", "top_p") if options.get(key, 0) > 0}
    return shortened(settings, conventions, options["max_gen_toks"] or LONGEST).override(changes)


def response_of(result: Mapping[str, Any]) -> str | tuple[float, bool]:
    if "log_likelihood" in result:
        return result["log_likelihood"], result["is_greedy"]
    return result["text"]
