"""Finding a tokenizer by its name. The class itself is in bpe.py, which knows nothing of checkpoints."""

from dataio import checkpoint
from dataio.bpe import Tokenizer
from dataio.hub_files import Repository, is_hugging_face
from dataio.hub_tokenizer import hub_tokenizer


def load_tokenizer(path: object) -> Tokenizer:
    """From a tokenizer.json, or from anything that --ckpt may name."""
    if is_hugging_face(path):
        return hub_tokenizer(Repository(str(path)))
    file = checkpoint.locate(path, names=("tokenizer.json", "best.pt", "last.pt"))
    if file.suffix == ".json":
        return Tokenizer.from_json(file.read_text("utf-8-sig", "replace"), file)
    return checkpoint.tokenizer_in(checkpoint.read(file), file)
