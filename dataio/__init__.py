"""Everything that is read from or written to disk: text, tokens, checkpoints and prompts."""
