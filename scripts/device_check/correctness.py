"""The device check's stages that ask whether results are right."""

from __future__ import annotations

import json
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.presets import as_config
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.text_model import TextModel, load
from jax_slowfast.jobs.tally import Tally
from jax_slowfast.models.architecture import Architecture, Experts, LayerSpec
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels.trials import TOLERANCE, trials_for
from jax_slowfast.models.narrow.formats import FORMATS, Format
from jax_slowfast.models.narrow.products import NARROW_KERNEL
from scripts.benchmarks.shapes import SHAPES
from scripts.grow import grow, sizes_of

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from jax_slowfast.io.tables import Row

REFERENCE = Path(__file__).parents[2] / "tests" / "reference"
_SMALL = replace(SHAPES["3m"], experts=Experts(count=16, chosen=4, width=128))
KERNEL_SHAPES = {
    "LLaDA": SHAPES["llada-8b"],
    "Dream": SHAPES["dream-7b"],
    "a window, and experts": replace(_SMALL, layers=(LayerSpec(1e4, window=64),)),
    "experts in int8": replace(_SMALL, head_dim=32, kv_heads=1).narrowed("int8"),
}
NARROW_SHAPES = {
    name: replace(_SMALL, experts=Experts(count=16, chosen=4, width=704), formats=((".*", format),))
    for name, format in {
        "int4": FORMATS["int4"],
        "int4 with zero points": Format("int4", None, 128, "float16", zero_points=True),
        "FP8": FORMATS["fp8"],
        "FP8 in blocks": Format("e4m3", None, 128, "float32"),
        "NVFP4": FORMATS["nvfp4"],
    }.items()
}
"""For the GPU's own products. The experts are as wide as DiffusionGemma's."""


def check(name: str, found: float, limit: float) -> Row:
    result = "ok" if found <= limit else "FAILED"
    return {"check": name, "found": f"{found:.2g}", "at most": f"{limit:.2g}", "result": result}


def compare_kernels(shapes: Mapping[str, Architecture]) -> Iterator[Row]:
    hardware = Hardware.of_device(jax.local_devices()[0])
    for name, sizes in shapes.items():
        for kernel, trial in trials_for(hardware, sizes).items():
            for case, error in trial(hardware, sizes):
                yield check(f"{name}: {kernel}, {case}", error, TOLERANCE)


def compare_narrow_kernels() -> Iterator[Row]:
    hardware = Hardware.of_device(jax.local_devices()[0])
    for name, sizes in NARROW_SHAPES.items() if hardware.kernel == "cuda" else ():
        for kernel in ("experts", NARROW_KERNEL):
            errors = dict(trials_for(hardware, sizes)[kernel](hardware, sizes))
            worst = max(errors, key=errors.__getitem__)
            yield check(f"{name}: {kernel}, at worst with {worst}", errors[worst], TOLERANCE)


def compare_quantized() -> Iterator[Row]:
    """Published formats, against the float weights that their own libraries unpack."""
    tokens = np.load(REFERENCE / "sdar-tiny-logits.npz")["token_ids"]
    call = jax.jit(lambda model: model(tokens))
    for name in ("sdar-fp8-block", "sdar-int4-asym", "sdar-nvfp4"):
        found, expected = (
            call(load(REFERENCE / "quantized" / folder, dtype="float32", mesh="data=1").network)
            for folder in (name, f"{name}-float")
        )
        yield check(f"{name}: max logit error", float(abs(found - expected).max()), 1e-3)


def compare_logits() -> Iterator[Row]:
    """Against those that the original code gave in float32."""
    limits = [
        ("float32", None, "max", 1e-4),
        ("bfloat16", None, "mean", 0.125),
        ("float32", "int8", "mean", 0.05),
    ]
    for name in ("llada-tiny", "dream-tiny"):
        reference = np.load(REFERENCE / f"{name}-logits.npz")
        for dtype, quantize, measure, limit in limits:
            model = load(REFERENCE / name, dtype=dtype, quantize=quantize, mesh="data=1").network
            logits = jax.jit(type(model).__call__)(model, reference["token_ids"])
            error = getattr(abs(np.asarray(logits, np.float32) - reference["logits"]), measure)()
            yield check(f"{name} in {quantize or dtype}: {measure} logit error", error, limit)


def replay_traces(count: int) -> Iterator[Row]:
    """Kinds of run from all over the two files. In float32, they use no kernel of ours."""
    lines = [
        REFERENCE.joinpath(name).read_text() for name in ("traces.jsonl", "block-traces.jsonl")
    ]
    traces = [trace for trace in map(json.loads, "".join(lines).splitlines()) if "steps" in trace]
    cases = [list(group) for _, group in groupby(traces, itemgetter("model", "options"))]
    for case in cases[:: max(1, len(cases) // count)][:count]:
        checkpoint = Checkpoint(str(REFERENCE / case[0]["model"]))
        results = Generator(checkpoint, dtype="float32", mesh="data=1", batch_size=2).generate_many(
            [Request(prompt_ids=trace["prompt_ids"]) for trace in case],
            as_config(Settings(**case[0]["options"], early_stop=bool(checkpoint.family.causality))),
        )
        fields = ("token_ids", "unmask_step", "steps")
        differing = sum(
            any(getattr(result, field) != case[result.index][field] for field in fields)
            for result in results
        )
        yield check(f"{case[0]['id']} and its kind: runs that differ, of {len(case)}", differing, 0)


def compare_answers(scratch: Path) -> Iterator[Row]:
    """The default settings in bfloat16, on the demo with heads of 128 that share keys in pairs."""
    sizes = replace(SHAPES["3m"], width=1024, heads=8, kv_heads=4)
    checkpoint = grow(scratch / "grown", sizes_of(sizes))
    requests = [Request(messages=chat) for chat, _ in unseen_chats(8, shots=2)]
    settings, texts = Settings(), []
    for portable in (False, True):
        generator = Generator(checkpoint, dtype="bfloat16", mesh="data=1", batch_size=4)
        hardware = generator.plan.hardware
        if portable:
            generator.plan = replace(generator.plan, hardware=replace(hardware, kernel="portable"))
        else:
            yield check("kernels that failed their trial", len(hardware.rejected), 0)
        texts.append([result.text for result in Tally(generator).answer(requests, settings)])
    yield check(f"answers that differ, of {len(requests)}", sum(map(str.__ne__, *texts)), 0)

    generator = Generator(checkpoint, dtype="float32", mesh="data=1")
    if peer := peer_for(generator):
        from scripts.benchmarks.peer.samplers import Generation

        options, conventions = generator.resolve(settings).in_force(), checkpoint.conventions
        prompts = map(generator.encoder.prompt, requests)
        answers = (Generation(peer, conventions, prompt, options).run() for prompt in prompts)
        theirs = map(TextModel(generator).decode, answers)
        yield check("answers that differ from PyTorch's", sum(map(str.__ne__, texts[0], theirs)), 0)


def peer_for(generator: Generator) -> Any:
    """The PyTorch model on the same weights, or None if no PyTorch can reach the device."""
    if not find_spec("torch") or generator.plan.platform == "tpu":
        return None
    import torch

    from scripts.benchmarks.peer.model import Model

    reaches = generator.plan.platform == "cpu" or torch.cuda.is_available()
    return Model(generator.model, generator.context_length) if reaches else None
