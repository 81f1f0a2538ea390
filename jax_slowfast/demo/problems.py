"""The demo model's word problems: two or three steps of small arithmetic."""

import random
import re
import zlib
from dataclasses import dataclass
from typing import Literal

Split = Literal["train", "test"]
Step = tuple[str, int]

LARGEST = 20
MOST_SHOTS = 4
PEOPLE = {
    **dict.fromkeys(["Mia", "Ana", "Zoe", "Lena", "Sara", "Emma", "Nora", "Alice"], "she"),
    **dict.fromkeys(["Tom", "Ben", "Sam", "Omar", "Leo", "Max", "Ravi", "Bob"], "he"),
}
THINGS = ["apples", "coins", "books", "cards", "pens", "shells", "eggs", "marbles", "stamps"]
OPENINGS = [
    "{name} has {n} {things}.",
    "{name} owns {n} {things}.",
    "{name} starts with {n} {things}.",
]
TIMES = [["First", "In the morning"], ["Then", "Next", "At noon"], ["Finally", "In the evening"]]
EVENTS = {
    "+": ["buys {n} more", "finds {n} {things}", "gets {n} more {things}", "wins {n}"],
    "-": ["loses {n}", "sells {n} {things}", "gives away {n}", "drops {n} of them"],
}
QUESTIONS = [
    "How many {things} does {name} have now?",
    "How many {things} are left?",
    "How many does {they} have?",
]
ACTIONS = {"+": "add", "-": "take away"}
ENDINGS = ["So {name} has {n} {things}.", "That leaves {name} with {n} {things}."]


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    answer: int


Chat = tuple[list[dict[str, str]], Problem]
"""The messages that ask a problem, and that problem."""


def draw_problem(rng: random.Random, split: Split) -> Problem:
    """Draws a problem. No chain of numbers and operations is in both splits, however worded."""
    start, steps = _draw_arithmetic(rng, split)
    name = rng.choice(list(PEOPLE))
    words = {"name": name, "they": PEOPLE[name], "things": rng.choice(THINGS)}
    story = [rng.choice(OPENINGS).format(n=start, **words)]
    working = ["{name} begins with {n}.".format(n=start, **words)]
    tells_the_time = rng.random() < 0.75
    total = start
    for times, (sign, n) in zip(TIMES, steps, strict=False):
        subject = f"{rng.choice(times)} {PEOPLE[name]}" if tells_the_time else PEOPLE[name].title()
        story.append(f"{subject} {rng.choice(EVENTS[sign]).format(n=n, **words)}.")
        before, total = total, _apply(total, (sign, n))
        working.append(f"{times[0]} {ACTIONS[sign]}: {before} {sign} {n} = {total}.")
    story.append(rng.choice(QUESTIONS).format(**words))
    working.append(rng.choice(ENDINGS).format(n=total, **words))
    return Problem(" ".join(story), f"{' '.join(working)}\n#### {total}", total)


def draw_chat(rng: random.Random, problem: Problem, shots: int) -> list[dict[str, str]]:
    """The messages that ask `problem` after `shots` solved examples from the training split."""
    messages = []
    for _ in range(shots):
        example = draw_problem(rng, "train")
        messages.append({"role": "user", "content": example.question})
        messages.append({"role": "assistant", "content": example.solution})
    return [*messages, {"role": "user", "content": problem.question}]


def unseen_chats(count: int, shots: int | None = None, seed: int = 0) -> list[Chat]:
    """Test problems, the same for the same seed. By default the shots go from zero to four."""
    rng = random.Random(seed)
    chats = []
    for index in range(count):
        problem = draw_problem(rng, "test")
        examples = index % (MOST_SHOTS + 1) if shots is None else shots
        chats.append((draw_chat(rng, problem, examples), problem))
    return chats


def final_number(text: str) -> int | None:
    found = re.search(r"#### (\d+)", text)
    return int(found[1]) if found else None


def is_wholly_right(text: str, solution: str) -> bool:
    """Whether the text is the solution word for word, in either ending."""
    return one_ending(text) == one_ending(solution)


def one_ending(text: str) -> str:
    usual, other = ENDINGS
    pattern = re.escape(other).replace(r"\{", "(?P<").replace(r"\}", r">\w+)")
    return re.sub(pattern, lambda found: usual.format(**found.groupdict()), " ".join(text.split()))


def _apply(total: int, step: Step) -> int:
    sign, n = step
    return total + n if sign == "+" else total - n


def _draw_arithmetic(rng: random.Random, split: Split) -> tuple[int, list[Step]]:
    length = rng.choice([2, 3])
    while True:
        totals = [rng.randint(2, LARGEST)]
        steps = [(rng.choice("+-"), rng.randint(2, 7)) for _ in range(length)]
        for step in steps:
            totals.append(_apply(totals[-1], step))
        held_out = zlib.crc32(repr((totals[0], steps)).encode()) % 8 == 0
        if held_out == (split == "test") and all(2 <= total <= LARGEST for total in totals):
            return totals[0], steps
