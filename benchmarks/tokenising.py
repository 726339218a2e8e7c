"""Time and peak memory for tokenising 20 MB and 200 MB, made by repeating the text of some files.

python -m benchmarks.tokenising en.train.jsonl zh.train.jsonl
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from support.cli import run_script

from benchmarks.timing import seconds
from config import DataConfig
from dataio import corpus, files, tokens


def tokenise(file: Path) -> tuple[float, float]:
    taken = seconds(lambda: tokens.prepare(DataConfig(data=(str(file),)), file.parent, 6144))
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    if not sys.argv[1:]:
        sys.exit(__doc__)
    pieces = [piece for file in files.find_files(sys.argv[1:]) for doc in corpus.read_documents(file) for piece in doc]
    print("| text | seconds | peak memory, MB |\n" + "| --- " * 3 + "|")
    for megabytes, line_end in [(20, "\n"), (20, " "), (200, " ")]:
        with TemporaryDirectory() as folder:
            with open(file := Path(folder, "text.txt"), "wb") as out:
                for piece in cycle(pieces):
                    out.write(piece.replace("\n", line_end).encode())
                    if out.tell() >= megabytes * 1e6:
                        break
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                taken, peak = process.submit(tokenise, file).result()
        print(f"| {megabytes} MB in {'one line' if line_end == ' ' else 'many lines'} | {taken:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    run_script(main)
