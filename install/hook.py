"""Builds the `flashmini` package out of the checkout.

The checkout's imports are bare (`from model import ...`), which reads well but must not reach
site-packages. So the wheel gets a copy of each module with its project imports prefixed.
"""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCRIPTS = ["generate", "train", "distill", "evaluate", "export"]
MODULES = ["cli", "config", "console", "devices", "model", "settings", *SCRIPTS]
FOLDERS = ["dataio", "decoding", "engines", "evaluation", "training", "zoo"]
NAMES = "|".join(MODULES + FOLDERS)

# An editable install runs the checkout itself, under its bare names, once `flashmini` is imported.
EDITABLE = """\
import importlib, sys

sys.path.insert(0, {root!r})
for name in {names!r}:
    globals()[name] = sys.modules["flashmini." + name] = importlib.import_module(name)
"""


def prefixed(source: str) -> str:
    source = re.sub(rf"^( *)from ({NAMES})\b(?=[\w.]* import )", r"\1from flashmini.\2", source, flags=re.MULTILINE)
    return re.sub(rf"^( *)import ({NAMES})$", r"\1from flashmini import \2", source, flags=re.MULTILINE)


class FlashMiniHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, self.stage = Path(self.root), Path(tempfile.mkdtemp())
        files = {"__init__.py": root / "install/package.py", "__main__.py": root / "install/command.py"}
        if version != "editable":
            paths = [root / f"{name}.py" for name in MODULES] + [
                p for name in FOLDERS for p in (root / name).glob("*.py")
            ]
            files |= {path.relative_to(root).as_posix(): path for path in paths}
            shutil.copytree(
                root / "pretrained", self.stage / "pretrained", ignore=shutil.ignore_patterns("*.py", "__*")
            )
        for name, path in files.items():
            source = prefixed(path.read_text("utf-8"))
            if version == "editable" and name == "__init__.py":
                source = EDITABLE.format(root=str(root), names=MODULES + FOLDERS) + source
            (self.stage / name).parent.mkdir(exist_ok=True)
            (self.stage / name).write_text(source, "utf-8")
        build_data["force_include"][str(self.stage)] = "flashmini"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.stage)
