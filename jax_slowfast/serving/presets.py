"""Chooses what a server compiles: its presets, their batch sizes and the longest prompt."""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jax_slowfast.config.presets import apply_config, chosen_settings, config_named, label_with
from jax_slowfast.config.values import COUNT
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.engine.batch.scheduler import CONTEXT_WIDTHS, context_width_for
from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError

DEFAULT, EXTRAS = "default", ("balanced", "fast")
USEFUL_PROMPT, SMALL_BATCH = 8192, 4
"""The batch gives way, down to this size, to prompts of this length, which agents soon reach."""
LEAST_PROMPT = 1024
"""It gives way altogether to these."""

log = logging.getLogger(__name__)


def served_settings(
    generator: Generator, configs: Sequence[str], given: Mapping[str, Any]
) -> dict[str, Resolved]:
    """Each config's settings under the `given` flags, by the name that a request uses."""
    names = [label_with(Path(c.base).stem, c.changes) for c in map(config_named, configs)]
    for name, config in zip(names, configs, strict=True):
        config_named(config).refuse_other_values(given)
        if names.count(name) > 1:
            raise InputError(f"two configs are named {name}, so a request could not choose one")
    named: dict[str, str | None] = dict(zip(names, configs, strict=True)) or {DEFAULT: None}
    return {
        name: generator.resolve(chosen_settings(config, given)) for name, config in named.items()
    }


def extra_settings(generator: Generator, default: Resolved) -> dict[str, Resolved]:
    """The shipped presets that are served beside the defaults, when no config is named."""
    if generator.checkpoint.conventions.causality:
        return {}
    extras = {}
    for name in EXTRAS:
        with suppress(InputError):  # A flag such as --speculate may rule one out.
            extras[name] = generator.resolve(apply_config(name, default.said))
    return extras


def prompt_limit(
    generator: Generator, settings: Sequence[Resolved], asked: int | None, reserved: int = 0
) -> int:
    """The most tokens in a prompt with its suffix. By default, as many as memory allows."""
    longest = generator.context_length - 1
    if asked is not None:
        if COUNT.check("--max-prompt-tokens", asked) > longest:
            raise InputError(
                f"--max-prompt-tokens {asked} leaves no room for an answer in the model's "
                f"context of {generator.context_length} tokens"
            )
        return asked
    widths = sorted({*CONTEXT_WIDTHS, *range(1024, longest + 1024, 1024)})
    room = generator.plan.capacity - generator.plan.weight_bytes - reserved

    def widest(slots: int, most: int, share: float = 1) -> int:
        tried = [width for width in widths if width <= context_width_for(min(most, longest))]
        needed = partial(generator.batch_bytes, settings, slots=slots)
        if needed(tried[-1]) <= room * share:
            return tried[-1]
        return tried[max(0, bisect_right(tried, room * share, key=needed) - 1)]

    whole = generator.most_slots
    with generator.usage.compiling():
        # Longer prompts are rare, and leave half of the memory to the rest of the machine.
        limit = widest(whole, longest, share=0.5)
        if limit < min(USEFUL_PROMPT, longest):
            limit = widest(generator.batch_size or min(whole, SMALL_BATCH), USEFUL_PROMPT)
        if limit < min(LEAST_PROMPT, longest):
            limit = widest(generator.batch_size or 1, LEAST_PROMPT)
    return min(limit, longest)


def batch_sizes(
    generator: Generator,
    chosen: Mapping[str, Resolved],
    extras: Mapping[str, Resolved],
    limit: int,
    reserved: int = 0,
) -> dict[str, int]:
    """Each preset's batch size: the chosen get equal ones, and the extras share what is left."""
    plan, needed = generator.plan, [*chosen.values()]
    slots = generator.slots_that_fit(needed, limit, reserved)
    if slots < (least := generator.batch_size or 1):
        room = plan.capacity - plan.weight_bytes - reserved
        gib = (generator.batch_bytes(needed, limit, least) - room) / 2**30
        raise InputError(
            f"out of memory: {least} sequences of {', '.join(chosen)} with prompts of {limit} "
            f"tokens need {gib:.1f} GiB more on a device; try a smaller --max-prompt-tokens, "
            "--batch-size or --gen-length, fewer configs, or --quantize int8 or int4"
        )
    sizes = dict.fromkeys(chosen, slots)
    reserved += generator.batch_bytes(needed, limit, slots)
    if slots := generator.slots_that_fit([*extras.values()], limit, reserved):
        return sizes | dict.fromkeys(extras, slots)
    if extras:
        log.info("no memory is left for %s: --config serves one instead", " and ".join(extras))
    return sizes
