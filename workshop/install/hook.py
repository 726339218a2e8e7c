"""Builds the `flashmini` package out of the checkout. The wheel gets each module with its imports prefixed."""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FROM_CHECKOUT = "from flashmini.editable import import_from\n\nimport_from({root!r})\n"


def package_sources(root: Path, editable: bool) -> dict[str, str]:
    """The text of each of the package's modules, by its path there."""
    imports = runpy.run_path(
        str(root / "workshop/install/imports.py")
    )  # the checkout is not on the path during a build
    files = {"__init__.py": root / "workshop/install/package.py", "__main__.py": root / "workshop/install/command.py"}
    if editable:
        files |= {name: root / "workshop/install" / name for name in ("editable.py", "imports.py")}
    else:
        files |= {f"{name}.py": root / f"{name}.py" for name in imports["MODULES"]}
        for folder in imports["FOLDERS"]:
            paths = set((root / folder).rglob("*.py")) - set((root / "workshop/install").iterdir())
            files |= {path.relative_to(root).as_posix(): path for path in paths}
    sources = {name: imports["prefixed"](path.read_text("utf-8"), path) for name, path in files.items()}
    if editable:
        sources["__init__.py"] = FROM_CHECKOUT.format(root=str(root)) + sources["__init__.py"]
    return sources


class FlashMiniHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        editable = version == "editable"
        sources = package_sources(root, editable)
        self.stage = Path(tempfile.mkdtemp())
        for name, source in sources.items():
            (self.stage / name).parent.mkdir(parents=True, exist_ok=True)
            (self.stage / name).write_text(source, "utf-8")
        if not editable:
            not_weights = shutil.ignore_patterns("*.py", "__*")
            shutil.copytree(root / "pretrained", self.stage / "pretrained", ignore=not_weights)
        build_data["force_include"][str(self.stage)] = "flashmini"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.stage)
