"""Replace the bundled model, or its block drafter, with a trained one: in bfloat16, and with no optimiser state.

python -m pretrained.bundle checkpoints/distilled
python -m pretrained.bundle checkpoints/dflash     # trained with --ckpt bundled
"""

import sys

from support.cli import run_script

from dataio import checkpoint
from workshop.models import drafter_file


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    source = sys.argv[1]
    contents = checkpoint.read_any(source)
    if "drafter" in contents:
        target, _ = checkpoint.unpack(checkpoint.read("bundled"), "bundled")
        network = drafter_file.unpack(contents, source, target)
        checkpoint.write(drafter_file.pack(network.bfloat16(), "bundled", "its target's writing"), drafter_file.BUNDLED)
    else:
        model, tokenizer = checkpoint.unpack(contents, source)
        packed = checkpoint.pack(model.bfloat16(), tokenizer, "Once upon a time", checkpoint.BUNDLED_TRAINED_ON)
        checkpoint.write(packed | {"ancestors": contents.get("ancestors", [])}, checkpoint.BUNDLED)


if __name__ == "__main__":
    run_script(main)
