"""The benchmarks that have a short name here: the paper's eight, and the demo's."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    runs_code: bool = False


def _texts(*names: str) -> dict[str, type]:
    return dict.fromkeys(names, str)


DEMOS = ("demo", "demo_exact")
"""The first reads an answer's final number, and the second all of it."""
_FLEXIBLE = "exact_match,flexible-extract"
_WRONG = [f"Incorrect Answer {number}" for number in (1, 2, 3)]

BENCHMARKS = {
    "gsm8k": Benchmark("gsm8k", "gsm8k", 4, _FLEXIBLE, _texts("question", "answer")),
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
    ),
    "bbh": Benchmark("bbh", "bbh/cot_fewshot", 3, fields=_texts("input", "target")),
    "mbpp": Benchmark("mbpp", "mbpp", 3, fields={"text": str, "test_list": list}, runs_code=True),
    "humaneval": Benchmark(
        "humaneval", "humaneval", 0, fields=_texts("prompt", "test", "entry_point"), runs_code=True
    ),
    **{name: Benchmark(name, shots=0, fields=_texts("question", "answer")) for name in DEMOS},
}
