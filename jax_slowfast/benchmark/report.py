"""A comparison of times, as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax_slowfast.io.tables import markdown, ratios, with_spread

GIB = 2**30
BREAK_EVEN = (
    "A config breaks even at the tokens a step that would match the autoregressive run's speed, "
    "if its steps cost what they do on average here, prefill included."
)
IN_TURN = "The models ran one after another, so a change in the machine's load shows in a speed-up."


def report(figures: Mapping[str, Any]) -> str:
    configs, rates = figures["configs"], figures["rates"]
    first = next(iter(configs.values()))["seconds"]
    dtypes = dict.fromkeys(config["dtype"] for config in configs.values())
    precision = ", ".join(filter(None, [*dtypes, figures["quantize"]]))
    races = any("break_even" in config for config in configs.values())
    runs = (
        {
            "config": name,
            "batch": config["batch_size"],
            "seconds": with_spread(config["seconds"]),
            "speed-up": ratios(first, config["seconds"]),
            "tokens/s": f"{config['tokens_per_second']:.1f}",
            "tokens/pass": config["tokens"] / config["passes"],
            **(_race(config) if races else {}),
            "positions computed": config["rows_computed"],
            "compile seconds": f"{config['compile_seconds']:.1f}",
            "peak GiB": config["peak_bytes"] / GIB,
        }
        for name, config in configs.items()
    )
    parts = [
        f"Prompts: {figures['prompts']}, on {figures['device']} in {precision}. "
        f"Rounds: {len(first)}, as the median with the range.",
        "\n".join(markdown(runs)),
        races and BREAK_EVEN,
        len({config["model"] for config in configs.values()}) > 1 and IN_TURN,
        "Peak memory is the compiler's figure for one device. "
        f"The whole run's was measured at {figures['process_peak_bytes'] / GIB:.2f} GiB.",
        rates
        and f"The first prompt's passes at batch 1, against "
        f"{rates['operations_per_second'] / 1e9:,.0f} GFLOP/s and "
        f"{rates['bytes_per_second'] / 1e9:,.1f} GB/s as measured in this run:",
        "\n".join(markdown(_passes(configs))),
    ]
    return "\n\n".join(part for part in parts if part) + "\n"


def _race(config: Mapping[str, Any]) -> dict[str, Any]:
    written = config["positions_written"] / config["steps"]
    return {"tokens/step": written, "breaks even at": config.get("break_even", "")}


def _passes(configs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name, config in configs.items():
        for group in config["passes_by_width"]:
            yield {
                "config": name,
                "positions": group["rows"],
                "passes": group["passes"],
                "ms each": 1000 * group["seconds"],
                "floor ms": 1000 * group["floor_seconds"],
                "limited by": group["limited_by"],
                "over the floor": group["seconds"] / group["floor_seconds"],
            }
