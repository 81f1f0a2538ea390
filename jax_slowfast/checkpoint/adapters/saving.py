"""Writes a network's `nnx.LoRA` layers as an adapter that peft reads."""

import re

import numpy as np
from jaxtyping import Float
from safetensors.numpy import save

from jax_slowfast.checkpoint.adapters.merging import ADAPTER_WEIGHTS, PREFIX, refuse_tied_layers
from jax_slowfast.checkpoint.export import write_json
from jax_slowfast.checkpoint.network import Factors
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.source import ADAPTER_CONFIG, DEMO
from jax_slowfast.checkpoint.tensors import Placement, some
from jax_slowfast.checkpoint.writer import new_folder
from jax_slowfast.errors import InputError


def write_adapter(checkpoint: Checkpoint, output: str) -> None:
    stored, network, placements = checkpoint.stored, checkpoint.in_memory, checkpoint.placements
    if not (network and network.adapters):
        raise InputError("the network has no nnx.LoRA layers: give it to with_network first")
    if checkpoint.adapter:
        raise InputError("the base has an adapter merged in: save it, and train on the saved one")
    if changed := [n for n in placements if not _are_equal(network.unmerged(n), stored.read(n))]:
        raise InputError(f"an adapter would lose the changes to {some(changed)}: use save")

    tensors: dict[str, np.ndarray] = {}
    ranks: dict[str, int] = {}
    for name, placement in placements.items():
        if network.adapters.keys() & placement.parameters.keys():
            module, (a, b) = name.removesuffix(".weight"), _factors(placement, network.adapters)
            tensors |= {f"{PREFIX}{module}.lora_A.weight": a, f"{PREFIX}{module}.lora_B.weight": b}
            ranks[module] = len(a)
    refuse_tied_layers(tensors, checkpoint.family)
    rank = min(ranks.values())
    others = {re.escape(module): other for module, other in ranks.items() if other != rank}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": DEMO if checkpoint.name == DEMO else checkpoint.source.origin,
        "target_modules": [*ranks],
        # nnx.LoRA does not scale its product, so alpha is the rank.
        **{"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others},
    }
    with new_folder(output) as folder:
        write_json(folder / ADAPTER_CONFIG, config)
        (folder / ADAPTER_WEIGHTS).write_bytes(save(tensors, metadata={"format": "pt"}))


def _are_equal(ours: np.ndarray, stored: np.ndarray) -> bool:
    return np.array_equal(ours, stored.astype(ours.dtype))


def _factors(
    placement: Placement, adapters: dict[str, Factors]
) -> tuple[Float[np.ndarray, "R I"], Float[np.ndarray, "O R"]]:
    """Where several matrices are published as one, each takes its own ranks and rows."""
    downs, ups, start = [], [], 0
    for path, rows in placement.parameters.items():
        if path in adapters:
            down, up = (np.asarray(factor, np.float32).T for factor in adapters[path])
            downs.append(down)
            ups.append(np.pad(up, [(start, placement.shape[0] - start - rows), (0, 0)]))
        start += rows
    a, b = np.concatenate(downs), np.concatenate(ups, 1)
    return np.ascontiguousarray(a), np.ascontiguousarray(b)
