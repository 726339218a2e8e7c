"""The docs' snippets run, and the names, files and flags that they cite exist."""

import importlib
import pkgutil
import re

import pytest

import generate
from workshop.engines import launcher
from workshop.install.imports import NAMES as MODULES

from helpers.common import ROOT

PATHS = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md"), ROOT / "pretrained/README.md"])
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in PATHS}


def on_any_page(pattern):
    """Every match, with its page. A pattern that has stopped matching would leave a test with nothing to check."""
    found = [(page, match) for page, text in PAGES.items() for match in re.findall(pattern, text)]
    assert found, pattern
    return found


SNIPPETS = on_any_page(r"(?s)```python\n(.*?)```")
NAMES = sorted({name for _, name in on_any_page(rf"`((?:{MODULES})\.(?!py`|json`|gguf`)[\w.]+)`")})


@pytest.mark.parametrize("snippet", [pytest.param(snippet, id=page) for page, snippet in SNIPPETS])
def test_a_snippet_runs(snippet, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "has_numba", lambda: False)  # no compiling here
    monkeypatch.setattr(generate, "DRAFTERS", dict(generate.DRAFTERS))
    exec(snippet, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("name", NAMES)
def test_a_name_exists(name):
    if name.startswith("engines.") and not name.startswith("workshop.engines.compiled."):
        pytest.importorskip("numba")
    pkgutil.resolve_name(name)


def test_links_and_files_exist():
    for page, link in on_any_page(r"\]\((?!https?:)([^)# ]+)[)#]"):
        assert ((ROOT / page).parent / link).exists(), f"{page} links to {link}"
    for page, file in on_any_page(r"`([\w/]+\.py)`"):
        assert (ROOT / file).exists(), f"{page} names {file}"


def test_links_to_headings_exist():
    for page, (file, anchor) in on_any_page(r"\]\((?!https?:)([^)#]*)#([^)]+)\)"):
        text = ((ROOT / page).parent / file).read_text("utf-8") if file else PAGES[page]
        anchors = {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
        }
        assert anchor in anchors, f"{page} links to {file}#{anchor}"


@pytest.mark.parametrize("readme", ["README.md", "README.zh.md"])
def test_the_chapters_lead_on_in_the_readmes_order(readme):
    order = re.findall(r"(?m)^\| \[\d+\. .*?\]\(docs/(.*?)\)", PAGES[readme])
    assert sorted(order) == sorted(path.name for path in ROOT.glob("docs/[0-9]*.md"))
    following = [re.findall(r"(?m)^Next: .*?\]\((.*?)\)", PAGES[f"docs/{chapter}"]) for chapter in order]
    assert following == [*([chapter] for chapter in order[1:]), []]


def test_each_command_uses_only_the_flags_of_its_own_script(capsys):
    for page, (script, arguments) in on_any_page(r"python (\w+)\.py((?:.*\\\n)*.*)"):
        with pytest.raises(SystemExit):
            importlib.import_module(script).main(["--help"])
        usage = capsys.readouterr().out.partition("\n\n")[0]  # the help below it also mentions other scripts' flags
        unknown = set(re.findall(r"--[a-z-]+", arguments)) - {"--help", *re.findall(r"--[a-z-]+", usage)}
        assert not unknown, f"{page} gives {script}.py {unknown}"
