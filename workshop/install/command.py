"""usage: flashmini generate|train|check|distill|evaluate|export|serve [--help] [flags]"""

import importlib
import sys

from support.cli import SCRIPTS, run_script

from config import require


def dispatch() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        return print(__doc__)
    require(name in SCRIPTS, f"there is no command {name!r}; {__doc__}")
    sys.argv[0] = f"flashmini {name}"
    importlib.import_module(f"flashmini.{name}").main()


def main() -> None:
    run_script(dispatch)


if __name__ == "__main__":
    main()
