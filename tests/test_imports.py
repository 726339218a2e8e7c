"""Imports run one way, and the required packages are enough. Imports inside functions count too."""

import ast
from graphlib import TopologicalSorter

from helpers import ROOT

from install.imports import FOLDERS, MODULES

# Each may import only from the rows below it, or from its own folder.
LAYERS = [
    {"check", "distill", "evaluate", "export", "serve"},
    {"train"},
    {"generate"},
    {"checking", "serving"},
    {"evaluation", "generation"},
    {"training", "engines"},
    {"decoding"},
    {"dataio"},
    {"zoo"},
    {"model"},
    {"config"},
    {"support"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for name in LEVEL for path in [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/*.py")]}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


GRAPH = {module: set(imports_of(module)) & FILES.keys() for module in FILES}


def reachable(module):
    return GRAPH[module].union(*map(reachable, GRAPH[module]))


def test_every_top_level_module_has_a_layer():
    folders = {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"benchmarks"}
    assert {path.stem for path in ROOT.glob("*.py")} | folders == LEVEL.keys()


def test_imports_run_downwards():
    for module, imported in GRAPH.items():
        ours = module.split(".")[0]
        for theirs in {name.split(".")[0] for name in imported} - {ours}:
            assert LEVEL[theirs] > LEVEL[ours], f"{module} imports {theirs}"


def test_there_is_no_circle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(FILES)


def test_readers_of_text_know_nothing_of_models():
    assert "model" in reachable("dataio.loading")
    assert "model" not in reachable("dataio.corpus") | reachable("dataio.tokens") | reachable("dataio.prompts")


def test_the_lesson_leads_to_at_most_ten_modules():
    assert len(GRAPH["generate"]) <= 10


def test_the_package_has_every_layer():
    assert set(MODULES + FOLDERS) == LEVEL.keys()
