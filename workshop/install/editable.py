"""An editable install imports the checkout's own files as `flashmini.NAME`, prefixing their imports as it goes.

The checkout is never put on `sys.path`, where its config.py and model.py would shadow the user's.
"""

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

from .imports import FOLDERS, MODULES, prefixed


class PrefixingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """No bytecode is cached, as the checkout's own scripts would take it for theirs."""
        source = prefixed(Path(self.path).read_text("utf-8"), self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class CheckoutFinder(MetaPathFinder):
    def __init__(self, root: Path) -> None:
        self.root = root

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        package, *parts = fullname.split(".")
        if package != "flashmini" or not parts or parts[0] not in MODULES + FOLDERS:
            return None
        place = self.root.joinpath(*parts)
        file = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
        if not file.is_file():
            return None
        return spec_from_file_location(fullname, file, loader=PrefixingLoader(fullname, str(file)))


def import_from(root: str) -> None:
    sys.meta_path.insert(0, CheckoutFinder(Path(root)))
