"""Text and records in, tokens out; tokenizers; and our own checkpoint file."""
