"""Fine-tunes a masked diffusion model, whole or by LoRA, for `slowfast generate --model OUTPUT`.

With no flags, it teaches the demo a new wording. Run the same command again to resume.
"""

import argparse
import hashlib
import json
import random
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jax_slowfast as sf
from jax_slowfast.demo.problems import draw_problem

ADAPTED = ("query", "key", "value", "out", "gate", "up", "down")


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]
    length: int
    """How much of the canvas is scored. A chat's answer is filled up with end tokens."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output", type=Path, help="a new folder; the training state is kept in OUTPUT.state")
    add("--model", default="demo")
    add("--variant", help="as for slowfast generate")
    add("--data", type=Path, help='JSON Lines, with "messages" or "text" in each row')
    add("--lora", type=int, metavar="RANK", help="train an adapter, and save it for peft")
    add("--steps", type=int, default=200)
    add("--batch-size", type=int, default=8)
    add("--learning-rate", type=float, help="(default: 1e-3 for the demo or a LoRA, else 1e-4)")
    add("--prompt-tokens", type=int, default=64, help="a chat with a longer prompt is left out")
    add("--answer-tokens", type=int, default=48, help="answers are cut there, and texts split")
    add("--held-out", type=int, default=32, help="the last rows, which are only measured")
    add("--save-every", type=int, default=50, metavar="STEPS")
    arguments = parser.parse_args()
    if min(value for value in vars(arguments).values() if isinstance(value, int)) < 1:
        parser.error("every number must be 1 or more")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists: name a new folder")
    if not arguments.data and arguments.model != "demo":
        parser.error("--model needs --data")
    return arguments


def demo_rows() -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for problem in (draw_problem(rng, "train") for _ in range(2000)):
        solution = problem.solution.replace("begins with", "starts with")
        solution = re.sub(r"(?:So|That leaves) (\w+) (?:has|with)", r"Finally \1 owns", solution)
        turns = {"user": problem.question, "assistant": solution}
        yield {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def rows_in(path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            row: Any = json.loads(line) if line.strip() else None
        except ValueError as error:
            raise sf.InputError(f"{path}, line {number}: {error}") from None
        match row:
            case {"messages": [*_, _, {"role": "assistant"}]}:
                yield row
            case {"text": str()} if not row.get("messages"):
                yield row
            case _ if row is not None:
                raise sf.InputError(
                    f"{path}, line {number}: a row needs text, or messages that end with the "
                    "assistant's"
                )


def examples_of(model: sf.TextModel, row: dict[str, Any], most: int, size: int) -> list[Example]:
    """For prompts of `most` tokens, and answers of `size`."""
    end = model.conventions.end_ids[0]
    if row.get("messages"):
        prompt = model.encode(row["messages"][:-1])
        whole = model.encode(row["messages"], continue_final_message=True)
        # The prompt's last token may merge with the answer's first.
        while prompt != whole[: len(prompt)]:
            prompt.pop()
        answer = (whole[len(prompt) :] + [end] * size)[:size]
        return [Example(prompt, answer, size)] if len(prompt) <= most else []
    # A text's first token is given, since a shifted model cannot predict it.
    tokens = [*model.encode(row["text"], raw=True), end]
    pieces = ((n, tokens[n : n + size]) for n in range(1, len(tokens), size))
    return [
        Example(tokens[max(0, n - most) : n], (piece + [end] * size)[:size], len(piece))
        for n, piece in pieces
    ]


def batch_of(model: sf.TextModel, examples: Sequence[Example], most: int) -> Any:
    prompts, answers, lengths = zip(*examples, strict=True)
    requests = [sf.Request(prompt_ids=prompt) for prompt in prompts]
    canvas = model.lay_out(requests, len(answers[0]), context_width=most + 1)
    return canvas, np.array(answers), np.array(lengths)


def with_lora(network: Any, rank: int) -> Any:
    network, rngs = nnx.clone(network), nnx.Rngs(0)
    for layer in network.layers:
        for name in (name for name in ADAPTED if hasattr(layer, name)):
            base = getattr(layer, name)
            (outputs, inputs), dtype = base.weight.shape, base.weight.dtype
            setattr(
                layer,
                name,
                nnx.LoRA(inputs, rank, outputs, base_module=base, dtype=dtype, rngs=rngs),
            )
    return network


def main(arguments: argparse.Namespace) -> None:
    # Adam's steps are too small for bfloat16, so only frozen weights may be in it.
    dtype = None if arguments.lora else "float32"
    model = sf.load(arguments.model, dtype=dtype, mesh="data=1", variant=arguments.variant)
    conventions, most, size = model.conventions, arguments.prompt_tokens, arguments.batch_size
    if conventions.causality:
        raise sf.InputError(
            "this model is causal, and training needs a bidirectional one: "
            "slowfast convert --to-diffusion makes one from a Llama or a Qwen"
        )
    if model.network.architecture.formats:
        raise sf.InputError("this model is quantized: start from the float weights")
    if arguments.lora and model.adapter:
        raise sf.InputError("this model is an adapter: merge it first, with slowfast convert")
    rows = list(rows_in(arguments.data) if arguments.data else demo_rows())
    found = [examples_of(model, row, most, arguments.answer_tokens) for row in rows]
    if skipped := found.count([]):
        print(f"{skipped} of {len(rows)} rows are left out, as empty or over --prompt-tokens")
    found = [examples for examples in found if examples]
    if cut := sum(examples[-1].answer[-1] not in conventions.end_ids for examples in found):
        print(f"{cut} of {len(rows)} answers are cut short at --answer-tokens")
    split = len(found) - min(arguments.held_out, len(found) // 5)
    training, held_out = (
        [e for row in part for e in row] for part in (found[:split], found[split:])
    )
    if not held_out:
        raise sf.InputError("the data needs five rows or more, so that one can be held out")

    network = with_lora(model.network, arguments.lora) if arguments.lora else model.network
    trained = nnx.LoRAParam if arguments.lora else nnx.Param
    graph, weights, *frozen = nnx.split(network, trained, ...)
    rate = arguments.learning_rate or (
        1e-3 if arguments.lora or arguments.model == "demo" else 1e-4
    )
    schedule = optax.warmup_cosine_decay_schedule(0, rate, arguments.steps // 20, arguments.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))
    remat = model.network.architecture.width > 1024

    def loss(weights: Any, frozen: Any, batch: Any, key: Any) -> Any:
        (canvas, answers, lengths), network = batch, nnx.merge(graph, weights, *frozen)
        return sf.diffusion_loss(
            network, conventions, canvas, answers, key, lengths=lengths, remat=remat
        )

    @jax.jit
    def update(state: Any, frozen: Any, batch: Any, key: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(state["weights"], frozen, batch, key)
        with jax.numpy_dtype_promotion("standard"):  # optax fails under strict promotion.
            updates, moments = optimizer.update(gradients, state["moments"])
        return {
            "weights": optax.apply_updates(state["weights"], updates),
            "moments": moments,
        }, value

    @jax.jit
    def nats(weights: Any, frozen: Any, batch: Any, key: Any) -> Any:
        (canvas, answers, lengths), network = batch, nnx.merge(graph, weights, *frozen)
        return -sf.elbo(network, conventions, canvas, answers, key, draws=2, lengths=lengths)

    def held_out_loss(weights: Any) -> float:
        """In nats a token. The masks are the same each time."""
        total = 0.0
        for start in range(0, len(held_out), size):
            some = held_out[start : start + size]
            batch = batch_of(model, (some * size)[:size], most)
            total += float(nats(weights, frozen, batch, jax.random.key(start))[: len(some)].sum())
        return total / sum(example.length for example in held_out)

    state = {"weights": weights, "moments": optimizer.init(weights)}
    folder = arguments.output.resolve().with_name(f"{arguments.output.resolve().name}.state")
    flags = {name: str(value) for name, value in vars(arguments).items() if name != "output"}
    flags["data"] = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
    flags["model"] = model.fingerprint()
    options, handler = ocp.CheckpointManagerOptions(max_to_keep=1), ocp.StandardCheckpointHandler()
    with ocp.CheckpointManager(folder, options=options, item_handlers=handler) as saved:
        if first := saved.latest_step() or 0:
            if saved.metadata(first).custom_metadata != flags:
                raise sf.InputError(
                    f"{folder} is from other flags, data or weights: restore them, or delete it"
                )
            state = saved.restore(first, args=ocp.args.StandardRestore(state))
        print(f"step {first}: held-out loss {held_out_loss(state['weights']):.3f}", flush=True)
        for step in range(first + 1, arguments.steps + 1):
            # A step's batch and masks follow from its number, so a resumed run is the same run.
            batch = batch_of(model, random.Random(step).choices(training, k=size), most)
            state, value = update(state, frozen, batch, jax.random.key(step))
            if step % arguments.save_every == 0 or step == arguments.steps:
                saved.save(step, args=ocp.args.StandardSave(state), custom_metadata=flags)
                measured = held_out_loss(state["weights"])
                saved.wait_until_finished()
                print(f"step {step}: loss {value:.3f}, held-out loss {measured:.3f}", flush=True)

    tuned = model.with_network(nnx.merge(graph, state["weights"], *frozen))
    (tuned.save_adapter if arguments.lora else tuned.save)(arguments.output)


if __name__ == "__main__":
    try:
        main(parse())
    except (sf.InputError, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
