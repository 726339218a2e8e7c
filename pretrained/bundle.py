"""Turn a trained checkpoint into the bundled one: bfloat16 weights, and no optimiser state.

python -m pretrained.bundle checkpoints/distilled
"""

import sys

from dataio import checkpoint

if __name__ == "__main__":
    model, tokenizer = checkpoint.unpack(checkpoint.read(sys.argv[1]), sys.argv[1])
    trained_on = "TinyStories and Chinese prose of the 1920s to 40s"
    checkpoint.write(checkpoint.pack(model.bfloat16(), tokenizer, "在深夜，", trained_on), checkpoint.BUNDLED)
