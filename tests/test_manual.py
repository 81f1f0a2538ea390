"""The manual's tables, names and links agree with the code and with each other."""

import inspect
import re
from pathlib import Path

import pytest

import jax_slowfast as sf
from scripts.manual import settings_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def test_the_tables_of_settings_are_those_that_the_code_gives():
    page = settings_tables.PAGE.read_text("utf-8")
    assert page == settings_tables.updated(page), "run scripts/manual/settings_tables.py"


def test_the_reference_has_every_public_name_with_its_parameters():
    listed = re.findall(r"(?m)^\| `(\w+)(?:\((.*?)\))?`", prose(ROOT / "docs" / "api.md"))
    methods = {name for name in vars(sf.TextModel) if not name.startswith("_")}
    assert {name for name, _ in listed} | {"conventions"} == {*sf.__all__, *methods}
    for name, parameters in listed:
        if parameters:
            things = filter(callable, (getattr(owner, name, None) for owner in (sf.TextModel, sf)))
            real = [[*inspect.signature(thing).parameters] for thing in things]
            assert re.findall(r"\w+", parameters) in [
                [n for n in r if n != "self" and n[0] != "_"] for r in real
            ]


def test_the_readme_lists_every_page():
    index = prose(ROOT / "README.md").partition("## Docs")[2]
    assert {f"docs/{page.name}" for page in PAGES[2:]} == set(re.findall(r"docs/\S+?\.md", index))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", prose(target))
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{name}#{anchor}"


def test_every_script_and_source_file_that_is_named_exists():
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    named = set(re.findall(r"(?<![\w/])((?:\w+/)+\w+\.(?:py|sh))", text))
    added_by_the_reader = {
        "jax_slowfast/caches/periodic.py",
        "jax_slowfast/models/families/acme.py",
    }
    for name in named - added_by_the_reader:
        assert (ROOT / name).exists() or (ROOT / "jax_slowfast" / name).exists(), name
