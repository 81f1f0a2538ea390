"""The benchmarks that have a short name here: the paper's eight, and the demo's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jax_slowfast.demo.problems import final_number, one_ending
from jax_slowfast.evaluation.tasks import gold, programs
from jax_slowfast.evaluation.tasks.gold import Gold


@dataclass(frozen=True)
class Benchmark:
    task: str
    """Its name in the harness."""
    folders: str = ""
    """Where the harness defines it and its group, with spaces between."""
    shots: int | None = None
    metric: str | None = None
    """The score, as the harness's `metric,filter`. The default is the task's first."""
    fields: Mapping[str, type] = field(default_factory=dict)
    """What each row of a local file must have."""
    gold: Gold | None = None
    program: Callable[..., str] | None = None
    """For a benchmark that runs code: makes a problem and its answer into a program."""
    extract: Callable[[str], object] | None = None
    """For a benchmark of the demo's problems: the part of an answer that must be right."""


def _texts(*names: str) -> dict[str, type]:
    return dict.fromkeys(names, str)


_QUESTION = _texts("question", "answer")
_FLEXIBLE = "exact_match,flexible-extract"
_WRONG = [f"Incorrect Answer {number}" for number in (1, 2, 3)]

BENCHMARKS = {
    "gsm8k": Benchmark("gsm8k", "gsm8k", 4, _FLEXIBLE, _QUESTION, gold.NUMBER),
    "gpqa": Benchmark(
        "gpqa_main_generative_n_shot",
        "gpqa/generative",
        5,
        _FLEXIBLE,
        _texts("Question", "Correct Answer", *_WRONG),
    ),
    "math": Benchmark(
        "minerva_math",
        "minerva_math benchmarks",
        4,
        "math_verify,none",
        _texts("problem", "solution"),
        gold.BOXED,
    ),
    "mmlu": Benchmark(
        "mmlu_generative",
        "mmlu/generative",
        5,
        fields={"question": str, "choices": list, "answer": int},
    ),
    "mmlu_pro": Benchmark(
        "mmlu_pro",
        "mmlu_pro",
        0,
        fields={"options": list, **_texts("question", "answer", "category")},
        gold=gold.LETTER,
    ),
    "bbh": Benchmark("bbh", "bbh/cot_fewshot", 3, fields=_texts("input", "target"), gold=gold.LINE),
    "mbpp": Benchmark(
        "mbpp", "mbpp", 3, fields={"text": str, "test_list": list}, program=programs.mbpp
    ),
    "humaneval": Benchmark(
        "humaneval",
        "humaneval",
        0,
        fields=_texts("prompt", "test", "entry_point"),
        program=programs.humaneval,
    ),
    "demo": Benchmark("demo", shots=0, fields=_QUESTION, gold=gold.MARKED, extract=final_number),
    "demo_exact": Benchmark(
        "demo_exact", shots=0, fields=_QUESTION, gold=gold.SOLUTION, extract=one_ending
    ),
}


def benchmark_named(name: str) -> Benchmark:
    """A name that is not ours is the harness's."""
    return BENCHMARKS.get(name, Benchmark(name))
