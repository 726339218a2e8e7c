"""Imports run one way. Those inside functions count too."""

import ast
from graphlib import TopologicalSorter

from workshop.install.imports import FOLDERS, MODULES

from helpers.common import ROOT

# Each may import only from its own folder, and from the rows below it.
LAYERS = [
    {"check", "distill", "evaluate", "export", "serve"},
    {"train"},
    {"generate"},
    {"workshop.checking", "workshop.distilling", "workshop.exporting", "workshop.serving"},
    {"workshop.evaluation", "workshop.terminal"},
    {"workshop.runtime"},
    {"workshop.drafters", "workshop.engines"},
    {"workshop.grammars", "workshop.models", "workshop"},
    {"training", "decoding"},
    {"dataio"},
    {"model"},
    {"config"},
    {"support"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def room(module):
    return ".".join(module.split(".")[: 2 if module.startswith("workshop") else 1])


PATHS = [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
FILES = {module_name(path): path for path in PATHS if path.parent.name != "install"}  # which only a build runs


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_imports_run_downwards_with_no_circle():
    graph = {module: set(imports_of(module)) & FILES.keys() for module in FILES}
    assert {room(module) for module in graph} == LEVEL.keys()
    for module, imported in graph.items():
        for theirs in set(map(room, imported)) - {room(module)}:
            assert LEVEL[theirs] > LEVEL[room(module)], f"{module} imports {theirs}"
    TopologicalSorter(graph).prepare()


def test_a_folders_own_file_holds_only_its_description():
    for path in FILES.values():
        if path.name == "__init__.py":
            assert len(ast.parse(path.read_text("utf-8")).body) == 1, path


def test_the_package_has_every_script_and_folder():
    folders = {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"benchmarks"}
    assert {path.stem for path in ROOT.glob("*.py")} | folders == set(MODULES + FOLDERS)


def test_no_test_file_imports_another():
    for path in [*ROOT.glob("tests/**/*.py"), *ROOT.glob("docs/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert " test_" not in ast.unparse(node).replace(".", " "), path
