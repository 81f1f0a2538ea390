"""A comparison as the paper's kind of table, and as a plot of score against speed."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import LogFormatter

from jax_slowfast.evaluation.wording import score_hides_repeats
from jax_slowfast.io import tables
from jax_slowfast.io.tables import Row

LEGEND = (
    "Scores are in percent, ± one standard error. The difference is paired with the first config, "
    "with its 95% interval. Tokens are the answers' own, and canvas tokens are gen_length for each "
    "answer. The speed-up is in time for the whole task."
)
ALIKE = "Where all rows score alike, the score has its 95% interval in place of the error."
FILTERS = "**A filter finds the answer in the text, and this task's filters disagree.**"
WORDING = (
    "Repeats are the percentage of answers that repeat a word or a phrase, and same answers the "
    "percentage that equal the first config's."
)
ATTEMPTS = (
    "With n answers to a row, its score is their mean. pass@n is the percentage of rows with a "
    "right one among them, and the majority is the score of the commonest answer."
)
MODELS = (
    "Models write answers of different lengths, and each counts the tokens of its own tokenizer."
)
MIXED_SETUPS = "**The answers were timed on different set-ups, so the speeds do not compare.**"
EARLY_STOP = "With early stop, canvas tokens include positions that the paper would have filled."
MIXED_STOPS = "**Only some configs stop early, which is a part of their speed-up.**"
NO_SPEED_UP = "**A speed-up is left out where all rows failed, or not the same ones.**"
LIKELIHOOD = "**A likelihood task uses no sampler and no cache, so it does not compare them.**"
PUBLISHED = "Published figures are from arXiv 2506.10848: one RTX 4090, batch 1, all rows."
UNRELEASED = "† The authors did not release these settings."


def markdown(model: str, tasks: Mapping[str, Sequence[Row]]) -> str:
    """`tasks` holds each task's figures under each config."""
    rows = [(task, figures) for task, configs in tasks.items() for figures in configs]
    cells = [_cells(task, figures) for task, figures in rows]
    columns = [name for name in cells[0] if any(row[name] for row in cells)]
    kinds = (figures[name] for _, figures in rows for name in ("dtype", "quantize"))
    precision = ", ".join(dict.fromkeys(filter(None, kinds)))
    setups = sorted({setup for _, figures in rows for setup in figures["timed_on"]})
    stops = {figures["settings"]["early_stop"] for _, figures in rows if figures["steps"]}
    notes = [
        LEGEND,
        any(figures.get("interval") for _, figures in rows) and ALIKE,
        any(other_filters(figures) for _, figures in rows) and FILTERS,
        any(figures["repeats"] is not None for _, figures in rows) and WORDING,
        any("pass_at_k" in figures for _, figures in rows) and ATTEMPTS,
        len(setups) > 1 and MIXED_SETUPS,
        True in stops and EARLY_STOP,
        len(stops) > 1 and MIXED_STOPS,
        any("draws" in configs[0] for configs in tasks.values() if configs[1:]) and LIKELIHOOD,
        len({figures["model"] for _, figures in rows}) > 1 and MODELS,
        any(figures["speed_up"] is None for _, figures in rows) and NO_SPEED_UP,
        any(figures["published"] for _, figures in rows) and PUBLISHED,
        any(figures["released"] is False for _, figures in rows) and UNRELEASED,
    ]
    parts = [
        f"{escaped(model)} ({precision}) on {'; '.join(setups)}",
        "\n".join(tables.markdown({name: row[name] for name in columns} for row in cells)),
        " ".join(note for note in notes if note),
        *_warnings(tasks),
    ]
    return "\n\n".join(parts) + "\n"


def plot(tasks: Mapping[str, Sequence[Row]], path: Path) -> None:
    across = min(4, len(tasks))
    down = -(-len(tasks) // across)
    names = [figures["config"] for figures in next(iter(tasks.values()))]
    legend = max(2, 0.1 * max(map(len, names))), 0.25 * len(names)
    size = 4 * across + legend[0], max(3.5 * down, legend[1])
    figure = Figure(figsize=size, layout="constrained")
    for place, (task, configs) in enumerate(tasks.items(), 1):
        axes = figure.add_subplot(down, across, place, title=task, xscale="log")
        for number, figures in enumerate(configs):
            scale = 100 if figures["is_share"] else 1
            score, (low, high) = figures["score"] or 0, error_bar(figures)
            axes.errorbar(
                figures["speed_up"] or math.nan,
                scale * score,
                [[scale * abs(score - low)], [scale * abs(high - score)]],
                fmt="osD^vP*X"[number % 8],
                capsize=3,
                # One that starts with _ would be left out.
                label=f" {drawable(figures['config'], number)}",
            )
        unit = " (%)" if configs[0]["is_share"] else ""
        if other_filters(configs[0]):
            unit = f" under {configs[0]['metric'].rpartition(',')[2]}{unit}"
        axes.set(xlabel=f"speed-up over {drawable(configs[0]['config'], 0)}", ylabel=f"score{unit}")
        if not any(figures["speed_up"] for figures in configs):
            axes.set_xlim(1, 10)  # A log scale needs a positive range.
    save_speed_up_plot(figure, path)


def error_bar(figures: Row) -> tuple[float, float]:
    """Its two ends: one standard error over the rows or, where they score alike, the interval."""
    score, error = figures["score"] or 0, figures["stderr"] or 0
    return figures.get("interval") or (score - error, score + error)


def save_speed_up_plot(figure: Figure, path: Path) -> None:
    """Writes plain numbers on each log scale, and gives the figure its last plot's legend."""
    for axes in figure.axes:
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, format="png", dpi=150)


def drawable(name: str, number: int) -> str:
    """A config's name or, if the plot's font lacks its letters, its place in the table."""
    letters = get_font(findfont(FontProperties())).get_charmap()
    return name if all(ord(letter) in letters for letter in name) else f"config {number + 1}"


def _warnings(tasks: Mapping[str, Sequence[Row]]) -> Iterator[str]:
    for task, (first, *others) in tasks.items():
        for figures in filter(score_hides_repeats, others):
            yield (
                f"**Warning: on {task}, the score of {figures['config']} hides worse text.** "
                f"{_percent(figures['repeats'])}% of its answers repeat a word or a phrase, and "
                f"{_percent(first['repeats'])}% under {first['config']}. Read its samples."
            )


def _cells(task: str, figures: Row) -> dict[str, str]:
    scale = 100 if figures["is_share"] else 1
    score = " ± ".join(
        f"{scale * figures[name]:.2f}" for name in ("score", "stderr") if figures[name] is not None
    )
    if interval := figures.get("interval"):
        score = "{:.2f} ({:.2f} to {:.2f})".format(
            *(100 * x for x in (figures["score"], *interval))
        )
    metric, _, filter_name = figures["metric"].rpartition(",")
    others = other_filters(figures)
    difference = {name: 100 * value for name, value in (figures["difference"] or {}).items()}
    published = figures["published"]
    return {
        "task": task,
        "config": figures["config"] + (" †" if figures["released"] is False else ""),
        "rows": str(figures["rows"]),
        "metric": escaped(metric.replace("_", " ")),
        "filter": "" if filter_name == "none" and not others else escaped(filter_name),
        "score": score,
        "other filters": listed(others, scale),
        "difference": "{mean:+.2f} ({low:+.2f} to {high:+.2f})".format(**difference)
        if difference
        else "",
        "pass@n": _percent(max((figures.get("pass_at_k") or {}).values(), default=None)),
        "majority": _percent(figures.get("majority_vote")) if figures["is_share"] else "",
        "repeats": _percent(figures["repeats"]),
        "same answers": _percent(figures["same_answers"]),
        "tokens/s": _number(figures["tokens_per_second"] or None),
        "canvas tokens/s": _number(figures["canvas_tokens_per_second"]),
        "speed-up": "" if figures["speed_up"] is None else f"{figures['speed_up']:.2f}×",
        "steps": _number(figures["steps_per_answer"]),
        "tokens/step": _number(figures["tokens_per_step"]),
        "empty": str(figures["empty_answers"] or ""),
        "too long": str(figures["too_long"] or ""),
        "other errors": str(figures["errors"] - figures["too_long"] or ""),
        "published score": f"{published['score']:.2f}" if published else "",
        "published canvas tokens/s": _number(published and published["tokens_per_second"]),
    }


def other_filters(figures: Row) -> dict[str, float]:
    """The same metric under the task's other filters, unless they all give the same score."""
    metric, _, main = figures["metric"].rpartition(",")
    found = ((*key.rpartition(",")[::2], score) for key, score in figures["metrics"].items())
    scores = {k: v for name, k, v in found if name == metric and k != main and v is not None}
    return scores if {*scores.values()} - {figures["score"]} else {}


def listed(scores: Mapping[str, float], scale: int) -> str:
    return ", ".join(f"{escaped(name)} {scale * score:.2f}" for name, score in scores.items())


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.{2 if value < 100 else 0}f}"


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))
