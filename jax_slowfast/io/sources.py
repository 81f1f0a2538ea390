"""Which Python files belong together. They are parsed here, and never run."""

import ast
from pathlib import Path


def with_its_imports(path: Path) -> list[Path]:
    """A Python file, and those beside it that it imports, directly or not."""
    found = [path]
    for file in found:
        for node in ast.walk(ast.parse(file.read_bytes(), file.name)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
                beside = {path.with_name(f"{name.rpartition('.')[2]}.py") for name in names}
                found += sorted(each for each in beside if each.is_file() and each not in found)
    return found
