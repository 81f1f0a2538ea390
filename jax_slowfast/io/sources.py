"""Which Python files belong together. They are parsed here, and never run."""

import ast
from collections.abc import Iterator
from pathlib import Path


def with_its_imports(path: Path, within: Path) -> list[Path]:
    """A Python file, and those that it imports, directly or not, from a folder or package."""
    found = [path]
    for file in found:
        for stem in _imported(file, within):
            for source in (stem.parent / f"{stem.name}.py", stem / "__init__.py"):
                if source.is_relative_to(within) and source.is_file() and source not in found:
                    found.append(source)
    return found


def _imported(file: Path, within: Path) -> Iterator[Path]:
    """Every path that an import may mean, since `from a import b` may name a module b."""
    for node in ast.walk(ast.parse(file.read_bytes(), file.name)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            roots = file.parents[level - 1 : level] if level else (within, within.parent)
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
            if not names[-1].lstrip(".").startswith("jax_slowfast"):
                yield from (
                    root.joinpath(*name.split(".")) for root in roots for name in names if name
                )
