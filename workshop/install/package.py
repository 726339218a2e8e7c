"""A small DeepSeek-style language model with exact speculative decoding."""

from generate import Generator, load_model

__all__ = ["Generator", "load_model"]
