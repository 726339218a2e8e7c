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
    for page, link in on_any_page(r"\]\((?!https?:)([^)#]+)"):
        assert ((ROOT / page).parent / link).exists(), f"{page} links to {link}"
    for page, file in on_any_page(r"`([\w/]+\.py)`"):
        assert (ROOT / file).exists(), f"{page} names {file}"


def test_each_command_uses_only_the_flags_of_its_own_script(capsys):
    for page, (script, arguments) in on_any_page(r"python (\w+)\.py((?:.*\\\n)*.*)"):
        with pytest.raises(SystemExit):
            importlib.import_module(script).main(["--help"])
        usage = capsys.readouterr().out.partition("\n\n")[0]  # the help below it also mentions other scripts' flags
        unknown = set(re.findall(r"--[a-z-]+", arguments)) - {"--help", *re.findall(r"--[a-z-]+", usage)}
        assert not unknown, f"{page} gives {script}.py {unknown}"
