"""Turn a trained checkpoint into the bundled one: bfloat16 weights, and no optimiser state.

python -m pretrained.bundle checkpoints/distilled
python -m pretrained.bundle checkpoints/dflash     # trained with --ckpt bundled
"""

import sys

from dataio import checkpoint
from workshop.models import drafter_file

if __name__ == "__main__":
    source = sys.argv[1]
    contents = checkpoint.read_any(source)
    if "drafter" in contents:
        network = drafter_file.unpack(contents, source, checkpoint.unpack(checkpoint.read("bundled"), "bundled")[0])
        checkpoint.write(drafter_file.pack(network.bfloat16(), "bundled", "its target's writing"), drafter_file.BUNDLED)
    else:
        model, tokenizer = checkpoint.unpack(contents, source)
        contents = checkpoint.pack(model.bfloat16(), tokenizer, "在深夜，", checkpoint.BUNDLED_TRAINED_ON)
        checkpoint.write(contents, checkpoint.BUNDLED)
