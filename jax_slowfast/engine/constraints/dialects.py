"""Rewrites schemas as people write them, in any draft, into the dialect of the validator."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

Entries = dict[str, Any]

VALUES = {"const", "enum", "default", "examples"}
BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
BY_NAME |= {"dependencies", "dependentRequired", "dependentSchemas"}
"""Keywords whose own keys are names, and no keywords."""
_LOOSE = re.compile(
    r"""(?P<members> \[\^?+ (?:\](?=(?:\\.|[^\[\]\\])*\]))? (?:\\.|[^\]\\])* \] )
      | \\[pPux]\{[^}]*\} | \\. | \{\d+,?\d*\} | \{(?P<most>,\d+)\} | .""",
    re.VERBOSE | re.DOTALL,
)
"""The pieces of a pattern, where a brace or a bracket may stand for itself."""


def rewritten(schema: Any, rewrite: Callable[[Entries], Entries]) -> Any:
    """With each schema in it rewritten. One may stand under any keyword, for a `$ref` to find."""
    if isinstance(schema, list):
        return [rewritten(part, rewrite) for part in schema]
    if not isinstance(schema, dict):
        return schema
    keywords = {}
    for key, value in schema.items():
        if key in BY_NAME and isinstance(value, dict):
            keywords[key] = {name: rewritten(part, rewrite) for name, part in value.items()}
        else:
            keywords[key] = value if key in VALUES else rewritten(value, rewrite)
    return rewrite(keywords)


def respelt(keywords: Entries) -> Entries:
    """What other validators take in any draft, as this one needs it."""
    if isinstance(pattern := keywords.get("pattern"), str):
        keywords["pattern"] = _in_strict_syntax(pattern)
    if isinstance(patterns := keywords.get("patternProperties"), dict):
        keywords["patternProperties"] = {_in_strict_syntax(p): v for p, v in patterns.items()}
    if isinstance(reference := keywords.get("$ref"), str):
        keywords["$ref"] = quote(reference, safe="#%/:?@!$&'()*+,;=")
    return keywords


def modernised(keywords: Entries) -> Entries:
    """In draft 2020-12. Real schemas mix the drafts, and under an old one `const` means nothing."""
    if isinstance(keywords.get("$schema"), str):
        del keywords["$schema"]
    if isinstance(name := keywords.get("$id"), str) and name.startswith("#"):
        del keywords["$id"]
        if name[1:2].isalpha():
            keywords["$anchor"] = name[1:]
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"
        is_flag = isinstance(keywords.get(exclusive), bool)
        if is_flag and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords["items"]
        keywords["items"] = keywords.pop("additionalItems", True)
    if isinstance(required := keywords.get("required"), bool):
        del keywords["required"]
    elif isinstance(required, list) and all(isinstance(name, str) for name in required):
        keywords["required"] = list(dict.fromkeys(required))
    return {k: v for k, v in keywords.items() if v is not None or k not in ("title", "description")}


def _in_strict_syntax(pattern: str) -> str:
    """Real patterns are written for Python or a browser, which take more than the validator."""
    spelt = {"{": r"\{", r"\Z": "$", r"\<": "<", r"\>": ">"}
    if pattern.startswith("(?s)"):
        pattern, spelt = pattern.removeprefix("(?s)"), spelt | {".": r"[\s\S]"}

    def piece(found: re.Match[str]) -> str:
        if found["most"]:
            return f"{{0{found['most']}}}"
        if not found["members"]:
            return spelt.get(found[0], found[0])
        opening = "[^" if found[0].startswith("[^") else "["
        members = re.findall(r"(?s)\\?.", found[0][len(opening) : -1])
        for place, member in enumerate(members):
            beside = "".join(members[max(0, place - 1) : place + 2])
            if member == "]" or (member == "-" and re.search(r"\\[dDsSwW]", beside)):
                members[place] = f"\\{member}"
            elif member in (r"\<", r"\>"):
                members[place] = member[1]
        return f"{opening}{''.join(members)}]"

    return _LOOSE.sub(piece, pattern)
