"""Pads the demo model out to a larger shape, without changing what it computes.

The result costs as much to run as a real model of that shape, and has real confidences.

    python scripts/grow.py OUTPUT --width 2048 --heads 16 --layers 12
    python scripts/grow.py OUTPUT --like GSAI-ML/LLaDA-8B-Instruct
"""

import argparse
import json
import math
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from tqdm import tqdm

from jax_slowfast.checkpoint.published import INDEX, read_index
from jax_slowfast.checkpoint.quantized.rounding import RoundedTensors
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tensors import fingerprint_of
from jax_slowfast.cli import shell
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.families.llada import LLADA
from scripts.benchmarks.shapes import SHAPES

MARK, MARK_WEIGHT = 2.0**-12, -(2.0**30)
"""A constant in one spare residual channel, too small to move a norm, and the head's weight on it
in the added vocabulary rows. The model has no bias, so this is what rules those tokens out."""


class GrownTensors:
    """The larger model's tensors, each made when it is read.

    Added units have random inputs and zero outputs, so added residual channels stay zero.
    """

    def __init__(self, demo: Checkpoint, grown: Checkpoint) -> None:
        small, large = demo.description.architecture, grown.description.architecture
        _check_room(small, large)
        self._demo, self._placements = demo, grown.placements
        self.shapes = {name: shape for name, (shape, _) in grown.placements.items()}
        self._noise = np.random.default_rng(0).normal(0, 0.01, 1_000_003).astype(jnp.bfloat16)

        # The residual stream is scaled up so that its mean square over the new width is the same.
        # Where that takes √2, two copies of it do so with a scale that bfloat16 holds exactly.
        ratio = large.width / small.width
        copies = 2 if ratio > 2 and math.log2(ratio) % 2 == 1 else 1
        self._scale = math.sqrt(ratio / copies)
        self._width, self._mark = small.width, copies * small.width

        # RoPE turns channel j of a small head as it turns channel j · stride of a large one.
        self._stride = large.head_size // small.head_size
        heads, channels = np.divmod(np.arange(small.width), small.head_size)
        keys = heads * large.head_size + channels * self._stride
        queries = keys + heads * large.head_size * (large.heads // large.kv_heads - 1)
        units = np.arange(small.mlp_width)
        self._units = {"query": queries, "out": queries, "key": keys, "value": keys}
        self._units |= {"gate": units, "up": units, "down": units}

    def read(self, name: str) -> np.ndarray:
        shape, (path,) = self._placements[name]
        part = path.removesuffix(".weight").rpartition(".")[2]
        known = name in self._demo.placements
        old = self._demo.tensors.read(name).astype(np.float32) if known else None
        width, mark = self._width, self._mark

        if part.endswith("norm"):
            new = np.ones(shape, jnp.bfloat16)
            return new if old is None else _put(new, np.s_[:width], old / self._scale)
        if part in ("out", "down"):
            new = np.zeros(shape, jnp.bfloat16)
            if old is None:
                return new
            where = np.ix_(np.arange(mark), self._units[part])
            return _put(new, where, np.tile(old * self._scale, (mark // width, 1)))

        new = np.resize(np.roll(self._noise, zlib.crc32(name.encode())), shape)
        if old is None:
            return new
        if part == "embedding":
            new[: len(old)] = 0
            new[:, mark : mark + 1] = MARK
            return _put(new, np.s_[: len(old), :mark], np.tile(old * self._scale, mark // width))
        rows = np.arange(len(old)) if part == "head" else self._units[part]
        if part == "head":
            new[:, mark : mark + 1] = MARK_WEIGHT
        # Added keys would change the scores, and added values V-verify's cosines.
        new[slice(None) if part in ("key", "value") else rows, : mark + 1] = 0
        gain = math.sqrt(self._stride) if part == "query" else 1  # Scores are divided by √E.
        return _put(new, np.ix_(rows, np.arange(width)), old * gain)

    def fingerprint(self) -> str:
        return fingerprint_of([np.array(shape) for shape in self.shapes.values()])


def _put(tensor: np.ndarray, where: Any, values: np.ndarray) -> np.ndarray:
    """Widens the tensor to float32 if bfloat16 would round the values."""
    if (values.astype(tensor.dtype).astype(np.float32) != values).any():
        tensor = tensor.astype(np.float32)
    tensor[where] = values
    return tensor


def _check_room(small: Architecture, large: Architecture) -> None:
    needs = {
        f"a width above {small.width}": large.width > small.width,
        f"at least {len(small.layers)} layers": len(large.layers) >= len(small.layers),
        f"at least {small.heads} key heads": large.kv_heads >= small.heads,
        f"a head size that is a multiple of {small.head_size}": not large.head_size
        % small.head_size,
        f"at least {small.mlp_width} MLP units": large.mlp_width >= small.mlp_width,
        f"at least {small.vocab_size} vocabulary rows": large.vocab_size >= small.vocab_size,
        "the demo's RoPE base and norm epsilon": (large.layers[0], large.norm_eps)
        == (small.layers[0], small.norm_eps),
        "an untied head and no biases": not (large.tied_head or large.qkv_bias),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(f"the larger shape needs {', and '.join(unmet)}")


def sizes_of(shape: Architecture) -> dict[str, int]:
    """An architecture's sizes, as LLaDA's config names them."""
    return {
        "d_model": shape.width,
        "n_layers": len(shape.layers),
        "n_heads": shape.heads,
        "n_kv_heads": shape.kv_heads,
        "mlp_hidden_size": shape.mlp_width,
        "vocab_size": shape.vocab_size,
        "embedding_size": shape.vocab_size,
    }


def grow(folder: Path, config: Mapping[str, Any], quantize: str | None = None) -> Checkpoint:
    """The demo under `config`. Only the config and the tokenizer are written to `folder`."""
    demo = Checkpoint("demo")
    token_ids = {key: value for key, value in demo.config.entries.items() if "token_id" in key}
    shutil.copytree(demo.source.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    entries = {**demo.config.entries, **config, **token_ids}
    (folder / "config.json").write_text(json.dumps(entries, indent=2) + "\n")
    try:
        tensors = GrownTensors(demo, Checkpoint(str(folder)))
    except InputError:
        shutil.rmtree(folder)
        raise
    grown = Checkpoint(str(folder), quantize=quantize)
    grown.stored = RoundedTensors(tensors, grown.formats)
    return grown


def save(grown: Checkpoint, shards: Mapping[str, str] | None = None) -> None:
    """Writes the weights, a shard at a time. By default each tensor is a shard."""
    shards = shards or {
        name: f"model-{number:05}-of-{len(grown.placements):05}.safetensors"
        for number, name in enumerate(grown.placements, 1)
    }
    folder, size = grown.source.folder, 0
    for shard in tqdm(sorted(set(shards.values())), "writing", disable=None):
        tensors = {name: grown.tensors.read(name) for name in shards if shards[name] == shard}
        safetensors.numpy.save_file(tensors, folder / shard)
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    index = {"metadata": {"total_size": size}, "weight_map": shards}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--like", help="a LLaDA checkpoint whose config and shards to follow")
    flags = {"width": "d_model", "layers": "n_layers", "heads": "n_heads"}
    flags |= {"kv-heads": "n_kv_heads", "mlp-width": "mlp_hidden_size", "vocab-size": "vocab_size"}
    for flag, key in flags.items():
        parser.add_argument(f"--{flag}", dest=key, type=int, metavar="N")
    arguments = parser.parse_args(argv)
    sizes = {key: size for key in flags.values() if (size := getattr(arguments, key)) is not None}

    if arguments.like is None:
        config = sizes_of(SHAPES["100m"]) | {"n_kv_heads": None, "embedding_size": None} | sizes
        save(grow(arguments.output, config))
        return 0
    like = Checkpoint(arguments.like)
    if sizes or like.family is not LLADA:
        raise InputError("--like takes a LLaDA checkpoint, and no sizes beside it")
    like.source.fetch([INDEX])
    shards = read_index(like.source.folder / INDEX)
    save(grow(arguments.output, like.config.entries), shards)
    return 0


if __name__ == "__main__":
    shell.exit_process(shell.exit_status(main))
