"""Turns an answer to HumanEval or MBPP into the program that tests it."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

_FENCED = re.compile(
    r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE
)


def humaneval(problem: Mapping[str, Any], answer: str, *, chat: bool) -> str:
    """The prompt and as much of the answer as parses, less what the function does not need."""
    name = problem["entry_point"]
    prompt = problem["prompt"]
    lines = (_code_in(answer, name) if chat else answer).splitlines(keepends=True)
    # A chat answer without a fence may start with prose.
    starts = [
        0,
        *(n for n, line in enumerate(lines) if chat and re.match(r"(def|from|import) ", line)),
    ]
    runs = [(start, end) for start in starts for end in range(start, len(lines) + 1)]
    runs.sort(key=lambda run: run[0] - run[1])
    trees = (_parsed(prompt + "".join(lines[start:end])) for start, end in runs)
    statements = next((tree.body for tree in trees if tree), [])
    tests = f"{problem['test']}\ncheck({name})\n"
    try:
        return "\n".join(
            [*map(ast.unparse, _needed(statements, set(re.findall(r"\w+", tests)))), tests]
        )
    except RecursionError:
        return tests


def mbpp(problem: Mapping[str, Any], answer: str, *, chat: bool) -> str:
    called = re.findall(r"(\w+)\s*\(", problem["test_list"][0])
    code = _code_in(answer, "|".join(called)) if chat else answer
    setup = [*(problem.get("test_imports") or []), problem.get("test_setup_code") or ""]
    return "\n".join([code, *setup, *problem["test_list"]]) + "\n"


def _code_in(answer: str, names: str) -> str:
    """The first fenced block that defines the function, or else the first, or else everything."""
    blocks = [
        _without_margin(found[2], found[0])
        for found in _FENCED.finditer(answer.replace("\r\n", "\n"))
        if found[1].lower() in ("", "py", "python", "python3")
    ]
    defining = [block for block in blocks if re.search(rf"^def ({names})\b", block, re.MULTILINE)]
    return [*defining, *blocks, answer][0]


def _without_margin(code: str, fence: str) -> str:
    """A block inside a list is indented as far as its fence."""
    margin = fence.partition("`")[0]
    return "".join(line.removeprefix(margin) for line in code.splitlines(keepends=True))


def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _needed(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """The imports, and the definitions that `names` lead to."""
    kept: set[ast.stmt] = {
        each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)
    }
    while found := [each for each in statements if each not in kept and _defined(each) & names]:
        kept.update(found)
        names = names.union(*map(_names, found))
    # An import from __future__ is valid only at the top, where the prompt now stands.
    return sorted(
        (each for each in statements if each in kept),
        key=lambda each: getattr(each, "module", None) != "__future__",
    )


def _defined(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=targets):
            return set().union(*map(_names, targets))
        case ast.AnnAssign(target=target):
            return _names(target)
    return set()


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
