"""The manual's links resolve, and its names, signatures and messages match the source."""

import inspect
import re
import runpy
from functools import reduce

import pytest
from paths import ROOT

import retrodict as rd
from retrodict.inference.method import METHODS

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
TABLE = "\n".join(re.findall(r"^\|.*", PAGES["docs/methods/sources.md"], re.MULTILINE))
API_PAGE = PAGES["docs/reference/api.md"]
MAX_PICTURE_BYTES = 100_000


def remove_code_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def list_links(page):
    """Return the absolute path and the anchor of each link on `page`."""
    path = ROOT / page
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", remove_code_blocks(PAGES[page]))
    return [
        ((path.parent / target).resolve() if target else path, anchor) for target, anchor in links
    ]


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", remove_code_blocks(path.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def find_in_table(pattern):
    matches = re.findall(pattern, TABLE)
    assert matches
    return matches


def get_public_object(name):
    return reduce(getattr, name.split("."), rd)


def test_the_names_in_the_table_exist():
    for name in find_in_table(r"\brd\.([\w.]*\w)"):
        get_public_object(name)


def test_the_arguments_in_the_table_exist():
    for name, arguments in find_in_table(r"\brd\.([\w.]+)\(([^()`]*)"):
        parameters = inspect.signature(get_public_object(name)).parameters
        assert set(re.findall(r"(\w+)=", arguments)) <= set(parameters), name


def test_the_methods_in_the_table_exist():
    assert set(find_in_table(r'method="([^"]*)"')) <= set(METHODS)


def test_the_scripts_in_the_table_exist():
    assert [
        name for name in find_in_table(r"benchmarks/\S+\.py") if not (ROOT / name).is_file()
    ] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for path, anchor in list_links(page):
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)


def test_the_index_links_every_page():
    linked_paths = {path for path, _ in list_links("docs/README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked_paths == {ROOT / "docs" / "README.md"}


def test_pictures_are_used_and_small():
    linked_paths = {path for page in PAGES for path, _ in list_links(page)}
    pictures = set(ROOT.glob("docs/images/*"))
    assert pictures
    assert pictures <= linked_paths
    assert max(path.stat().st_size for path in pictures) < MAX_PICTURE_BYTES


@pytest.mark.parametrize(
    "module", [rd, rd.fem, rd.fvm, rd.fvm.water, rd.examples], ids=lambda module: module.__name__
)
def test_every_public_name_has_an_entry(module):
    prefix = module.__name__.replace("retrodict", "rd")
    missing_names = [
        name
        for name in module.__all__
        if not name.startswith("_")
        and not inspect.ismodule(getattr(module, name))
        and f"\n### {prefix}.{name}\n" not in API_PAGE
    ]
    assert missing_names == []


def test_the_api_page_matches_the_signatures_and_docstrings():
    expected_page = runpy.run_path(ROOT / "docs" / "build_reference.py")["render_reference"]()
    assert expected_page == API_PAGE, "Run python docs/build_reference.py"


def test_the_quoted_reasons_are_in_the_source():
    source = "\n".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    source = re.sub(r'"\n +f?"', "", source)  # joins adjacent string literals
    first_cells = re.findall(r"^\| (`[^|]*)", PAGES["docs/how-to/not-converged.md"], re.MULTILINE)
    phrases = re.findall(r"`([^`]+)`", "".join(first_cells))
    assert phrases
    assert [phrase for phrase in phrases if phrase not in source] == []
