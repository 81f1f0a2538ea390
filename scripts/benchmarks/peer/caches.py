"""One sequence's passes, without a cache or with one. Rows count from the prompt's start."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from collections.abc import Mapping

    from jaxtyping import Float, Int

    from scripts.benchmarks.peer.model import Model


class Passes:
    def __init__(self, model: Model, prompt_length: int, options: Mapping[str, Any]) -> None:
        self.model, self.prompt_length, self.options = model, prompt_length, options
        if options["cache"] == "none":
            return
        sizes, length = model.sizes, prompt_length + options["gen_length"]
        empty, depth = model.embedding.new_empty, len(model.blocks)
        self.keys = empty(depth, sizes.kv_heads, length, sizes.head_size)
        self.values = torch.empty_like(self.keys)
        self.deltas = empty(depth, length, sizes.width) if options["cache"] == "dllm" else None
        self.drift = empty(length, sizes.width)

    def __call__(
        self,
        tokens: Int[Tensor, " S"],
        positions: Int[Tensor, " S"],
        wanted: Int[Tensor, " C"],
        step: int,
        block: range,
        opens_block: bool,
    ) -> Float[Tensor, "C V"]:
        """The logits of the wanted rows. `tokens` ends where the view does."""
        model, options, seen = self.model, self.options, len(tokens)
        self.positions = positions
        match options["cache"]:
            case "none":
                return model.logits(self._plain(tokens)[wanted])
            case "dllm":
                start = self.prompt_length if step % options["prompt_interval"] else 0
                moved = opens_block and "suffix_window" in options
                if moved or step % options["response_interval"] == 0:
                    self._renew(tokens, slice(start, seen))
                elif options["refresh_ratio"]:
                    self._renew(tokens, slice(start, seen), verify=True)
                elif start == 0:
                    self._renew(tokens, slice(0, self.prompt_length))
            case _ if opens_block:
                self._renew(tokens, slice(0, seen))
            case "prefix":
                self._renew(tokens, slice(block.start, seen))
            case "dual":
                self._renew(tokens, slice(block.start, min(block.stop, seen)))
        return model.logits(model.embedding[tokens[wanted]] + self.drift[wanted])

    def _plain(self, tokens: Int[Tensor, " S"]) -> Float[Tensor, "S D"]:
        x, rotation = self.model.embedding[tokens], self.model.rotation(self.positions)
        for block in self.model.blocks:
            h = block.normed(x)
            keys, values = block.heads(block.key, h, rotation), block.heads(block.value, h)
            x += block.delta(x, block.heads(block.query, h, rotation), keys, values)
        return x

    def _renew(self, tokens: Int[Tensor, " S"], rows: slice, *, verify: bool = False) -> None:
        embedded, seen = self.model.embedding[tokens[rows]], len(tokens)
        x = embedded.clone()
        for depth, block in enumerate(self.model.blocks):
            keys, values = self.keys[depth, :, :seen], self.values[depth, :, :seen]
            h = block.normed(x)
            new_values = block.heads(block.value, h)
            picked = self._most_moved(values[:, rows], new_values, rows) if verify else slice(None)
            recomputed = picked + rows.start if isinstance(picked, Tensor) else rows
            values[:, rows] = new_values
            if len(h := h[picked]):
                rotation = self.model.rotation(self.positions[recomputed])
                keys[:, recomputed] = block.heads(block.key, h, rotation)
                delta = block.delta(x[picked], block.heads(block.query, h, rotation), keys, values)
                if self.deltas is not None:
                    self.deltas[depth, recomputed] = delta
            x += delta if self.deltas is None else self.deltas[depth, rows]
        self.drift[rows] = x - embedded

    def _most_moved(
        self, old: Float[Tensor, "K W E"], new: Float[Tensor, "K W E"], rows: slice
    ) -> Int[Tensor, " picks"]:
        """V-verify's rows, after those of the prompt if it is due."""
        due = self.prompt_length - rows.start
        old, new = (heads[:, due:].transpose(0, 1).flatten(1).float() for heads in (old, new))
        cosine = functional.cosine_similarity(old, new)
        order = cosine.masked_fill_(cosine >= 0.9999, 1).argsort(stable=True)
        picks = order[: int(len(order) * self.options["refresh_ratio"])] + due
        return torch.cat([torch.arange(due, device=picks.device), picks])
