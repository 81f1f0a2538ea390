"""DiffusionGemma on a GPU that is not here: whether it fits, and a step's time over its floor."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from jax_slowfast.benchmark.floor import Pass as Work
from jax_slowfast.benchmark.floor import weights_read
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.devices.memory import GIB, total_bytes
from jax_slowfast.engine.devices.replicas import peak_bytes
from jax_slowfast.io.tables import Row
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.kernels.cuda import Grid
from jax_slowfast.models.kernels.experts import rows_on_a_gpu
from scripts.absent_devices.answer_time import Cost, Estimator
from scripts.absent_devices.full_size import FullSize
from scripts.absent_devices.real_schedule import Pass, Step
from scripts.absent_devices.step_costs import row
from scripts.absent_devices.targets import Target

PROMPT = 4096


class DenoisingEstimator(Estimator):
    """For a whole model, whose layers differ in their heads and in the keys that they see."""

    draws = True

    def floor(self, step: Step) -> Cost:
        total = Cost(weights_read(self._model, int(step.passes[0].recomputed.sum())))
        for keys in step.passes[0].keys.tolist():
            work = self._work(keys)
            total += Cost(self._bytes_in_view(work), work.operations(self.sizes))
        return total

    def _beside_kernels(self, pass_: Pass) -> Cost:
        """What the program's text does not have: attention's work, and the experts' tiles."""
        sizes, shape, total = self.sizes, self.shapes[pass_.shape], Cost()
        for work in map(self._work, pass_.keys.tolist()):
            total += Cost(self._bytes_in_view(work))
            for spec in sizes.layers:
                layer = sizes.of_layer(spec)
                heads, tile = (layer.heads, layer.kv_heads), shape.query_tiles[0]
                grid = Grid.of(shape.recomputed, *heads, tile, self.card.cores, layer.head_size)
                rows = math.ceil(work.recomputed / grid.tile) * grid.rows * layer.kv_heads
                total += Cost(operations=4 * layer.head_size * rows * work.seen(sizes, spec))
        return total + self._experts(shape.recomputed, int(pass_.recomputed.sum()))

    def _experts(self, room: int, tokens: int) -> Cost:
        """Tokens choose at random. Each tile after an expert's first reads its weights again."""
        experts = self.sizes.experts
        assert experts
        rows = rows_on_a_gpu(math.ceil(room * experts.chosen / experts.count))
        shape = len(self.sizes.layers), experts.count
        loads = np.random.default_rng(0).binomial(tokens, experts.chosen / experts.count, shape)
        tiles = np.ceil(loads / rows)
        weights = total_bytes([layer.mixture.experts for layer in self._model.layers])
        operations = 2 * 3 * self.sizes.width * experts.width * rows * tiles.sum()
        return Cost(weights * max(0, tiles.mean() - 1), operations)

    def _work(self, keys: int) -> Work:
        block = self.loop.recipe.block_length
        return Work(block, keys, block)

    def _bytes_in_view(self, work: Work) -> int:
        layers = self._model.layers
        return sum(2 * 2 * layer.kv_width * work.seen(self.sizes, layer.spec) for layer in layers)


def measure_denoising(target: Target, sizes: Architecture, slots: int | None) -> Iterator[Row]:
    """By its published settings, at the largest batch unless `slots` is given."""
    loop = FullSize(target.plan(sizes), Settings(), slots, PROMPT)
    name = f"{loop.slots} × {PROMPT} tokens"
    yield row(f"{name}: GiB", peak_bytes(loop.compiled) / GIB, round(target.gib, 1))
    yield row(f"{name}: GiB of temporaries", loop.memory.temp_size_in_bytes / GIB, None)
    yield row(f"{name}: copies and other faults of memory", len(loop.faults()), 0)
    estimator, block = DenoisingEstimator(target, sizes, loop), loop.recipe.block_length
    tokens, blocks = loop.slots * block, np.full(loop.slots, block)
    index = next(n for n, size in enumerate(estimator.shapes) if size.recomputed >= tokens)
    step = Step([Pass(index, blocks, blocks, blocks + PROMPT)], tokens)
    (cost,), least = estimator.costs(step), estimator.floor(step)
    seconds = cost.seconds(estimator.card)
    yield row(f"{name}: bytes moved, over the floor's", cost.bytes / least.bytes, None)
    yield row(f"{name}: arithmetic, over the floor's", cost.operations / least.operations, None)
    yield row(f"{name}: waits on the host", cost.waits, None)
    name += f": a denoising step's estimate over the floor ({1000 * seconds:.1f} ms)"
    yield row(name, seconds / least.seconds(estimator.card), 1.3)
