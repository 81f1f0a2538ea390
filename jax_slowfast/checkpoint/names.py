"""Matches the tensor names that training tools save to those that a family publishes."""

import logging
import re
from collections.abc import Collection, Iterable

from jax_slowfast.checkpoint.tensors import some
from jax_slowfast.errors import InputError

WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""What torch.compile, data parallelism and activation checkpointing put into a name."""
BASE_PREFIX = "model."
"""transformers adds or drops it, to load a model without its head into one with, or back."""
BUFFERS = ("inv_freq", "cos_cached", "sin_cached", "position_ids")
"""Tables that older code saved, and that follow from the config."""
QUANTIZED_PARTS = ("qweight", "qzeros", "absmax", "weight_scale", "weight_scale_inv", "SCB")

log = logging.getLogger(__name__)


def match_names(stored: Iterable[str], needed: Collection[str]) -> dict[str, str]:
    """Each stored name by its published one. A surplus one stays only if it would be an error."""
    found: dict[str, str] = {}
    modules = set(map(_module, needed))
    for name in stored:
        parts = [part for part in name.split(".") if part not in WRAPPERS]
        if set(parts) & set(QUANTIZED_PARTS):
            raise quantized(f"it holds {name}")
        plain = ".".join(parts)
        forms = plain, BASE_PREFIX + plain, plain.removeprefix(BASE_PREFIX)
        ours = next((form for form in forms if _module(form) in modules), plain)
        if not ours.endswith(BUFFERS) and (other := found.setdefault(ours, name)) != name:
            raise InputError(f"the checkpoint holds both {other} and {name}")
    # A layer's tensor, a bias or an adapter's matrix could not be left out without harm.
    layers = {stack for name in needed if (stack := _stack(name))}
    unused = [
        name
        for name in found
        if _module(name) not in modules and _stack(name) not in layers and "lora_" not in name
    ]
    # With tensors missing, the others are what the message must show. A tied head may be.
    if unused and len(found) - len(unused) >= len(needed) - 1:
        log.warning("the model has no use for the checkpoint's tensor %s", some(unused))
        return {name: each for name, each in found.items() if name not in unused}
    return found


def quantized(sign: str) -> InputError:
    return InputError(
        f"the checkpoint is quantized ({sign}), and only float weights can be read: "
        "use the model that it was made from, with --quantize int8 if memory is short"
    )


def _module(name: str) -> str:
    return re.sub(r"\d+", "0", name).rpartition(".")[0]


def _stack(name: str) -> str | None:
    """What stands before a layer's number, with or without the base's prefix."""
    found = re.match(r"(.*?)\.\d+\.", name)
    return found[1].replace(BASE_PREFIX, "") if found else None
