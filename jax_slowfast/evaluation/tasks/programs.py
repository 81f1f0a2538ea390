"""Turns an answer to HumanEval or MBPP into the program that tests it."""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

_FENCED = re.compile(r"```+([^\n`]*)(.*?)(?:```+|\Z)", re.S)
_PYTHON = re.compile(r"[ \t]*(python[\d.]*|py)?(\s*(\{.*\}|\w+=\S+))*", re.I)
"""What may follow an opening fence: the language, and attributes such as title="a.py"."""
_CLOSING = re.compile(r"```+(?=[^`'\"\n]*$)", re.M)
"""A fence that is no part of a string."""
_FUTURE = re.compile(r"^from __future__ import \w+\n", re.M)
_OPENING = re.compile(r"(def|class|from|import) |@")


def humaneval(problem: Mapping[str, Any], answer: str, *, chat: bool) -> str:
    tests = f"{problem['test']}\ncheck({problem['entry_point']})\n"
    return _cleaned(problem["prompt"], answer, tests, chat=chat)


def mbpp(problem: Mapping[str, Any], answer: str, *, chat: bool) -> str:
    """A completion runs whole, as it does in the harness."""
    setup = [*(problem.get("test_imports") or []), problem.get("test_setup_code") or ""]
    tests = "\n".join([*setup, *problem["test_list"], ""])
    return _cleaned("", answer, tests, chat=True) if chat else f"{answer}\n{tests}"


def _cleaned(prompt: str, answer: str, tests: str, *, chat: bool) -> str:
    """As much of the answer as parses, less what the tests do not need, and then the tests."""
    prompt, answer = (re.sub(r"\r\n?", "\n", text) for text in (prompt, answer))
    # Such an import is valid only at the top, where the prompt is about to stand.
    futures, answer = _FUTURE.findall(answer), _FUTURE.sub("", answer)
    wanted, source = _globals(tests), prompt
    for piece in _code_in(answer, wanted) if chat else [_CLOSING.sub("\n```", answer)]:
        source = _extended(source, piece, chat=chat)
    return "".join([*futures, _needed(source, wanted), "\n", tests])


def _code_in(answer: str, wanted: set[str]) -> list[str]:
    """The fenced blocks up to the first that defines a tested function, or else all the text."""
    blocks = []
    for block in _fenced(answer):
        blocks.append(block)
        if _defines(block, wanted):
            return blocks
    bare = re.sub(r"^ (?=\S)|\[(BEGIN|DONE)\]", "", _CLOSING.sub("\n```", answer))
    # A lone fence may close the code, and then what looks like a block is none.
    return blocks if any(map(str.strip, blocks)) and not _defines(bare, wanted) else [bare]


def _fenced(answer: str) -> Iterator[str]:
    """The blocks of Python. Parallel decoding may leave no line break between fence and code."""
    for found in _FENCED.finditer(answer):
        opening, code = found[1], found[2].removeprefix("\n")
        if glued := _PYTHON.sub("", opening, 1).rstrip():
            if re.fullmatch(r"[\w+#-]+", glued):  # Another language.
                continue
            code = f"{re.sub(r'^ (?=[^ ])', '', glued)}\n{code}"
        # A block inside a list is indented as far as its fence.
        line = answer[: found.start()].rpartition("\n")[2]
        margin = line.removesuffix(line.lstrip(" \t"))
        is_indented = found[2].startswith(f"\n{margin}")
        yield re.sub(f"(?m)^{margin}(?=.)", "", code) if is_indented else code


def _defines(code: str, wanted: set[str]) -> bool:
    return not wanted.isdisjoint(re.findall(r"(?m)^def (\w+)", code))


def _extended(source: str, piece: str, *, chat: bool) -> str:
    """`source` and the longest run of the piece's lines that parses. A chat may open with prose."""
    lines = [f"{line}\n" for line in piece.split("\n")]
    starts = [0, *(n for n, line in enumerate(lines) if chat and _OPENING.match(line))]
    runs = [(start, end) for start in starts for end in range(start + 1, len(lines) + 1)]
    runs.sort(key=lambda run: run[0] - run[1])
    return next(filter(_globals, (source + "".join(lines[a:b]) for a, b in runs)), source)


def _needed(source: str, wanted: set[str]) -> str:
    """The imports, and the definitions that the wanted names lead to."""
    if not _globals(source):
        return source
    lines = source.split("\n")
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(source).body

    def text(statement: ast.stmt) -> str:
        decorators = getattr(statement, "decorator_list", [])
        first = min(node.lineno for node in [statement, *decorators])
        return "\n".join(lines[first - 1 : statement.end_lineno])

    kept: set[ast.stmt] = {s for s in statements if isinstance(s, ast.Import | ast.ImportFrom)}
    while found := [node for node in statements if node not in kept and _defined(node) & wanted]:
        kept.update(found)
        wanted = wanted.union(*(_globals(text(node)) for node in found))
    return "\n".join(text(node) for node in statements if node in kept)


def _defined(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=targets):
            nodes = [node for target in targets for node in ast.walk(target)]
            return {node.id for node in nodes if isinstance(node, ast.Name)}
        case ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def _globals(source: str) -> set[str]:
    """The top-level names that code defines or uses. There are none if it does not parse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tables = [symtable.symtable(source, "answer", "exec")]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return {symbol.get_name() for symbol in symbols if symbol.is_global()}
