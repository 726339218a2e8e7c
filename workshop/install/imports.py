"""Turns the checkout's bare imports (`from model import ...`) into those of the `flashmini` package.

Bare names read well, but in site-packages they would collide with other people's modules.
"""

import ast
import re

SCRIPTS = ["generate", "train", "check", "distill", "evaluate", "export", "serve"]
MODULES = ["config", "model", *SCRIPTS]
FOLDERS = ["dataio", "decoding", "support", "training", "workshop"]
NAMES = "|".join(MODULES + FOLDERS)


def prefixed(source: str, path: object) -> str:
    """Every line keeps its number. An import of ours that is left bare is an error."""
    source = re.sub(rf"(?m)^( *)from ({NAMES})\b(?=[\w.]* import )", r"\1from flashmini.\2", source)
    source = re.sub(rf"(?m)^( *)import ({NAMES})(?=( as \w+)? *(#.*)?$)", r"\1from flashmini import \2", source)
    for node in ast.walk(ast.parse(source, str(path))):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules = [node.module]
        else:
            continue
        for module in modules:
            if module.partition(".")[0] in MODULES + FOLDERS:
                remedy = f"write `from {module} import ...` on a line of its own"
                raise ImportError(f"{path}:{node.lineno}: this import of {module} cannot be packaged; {remedy}")
    return source
