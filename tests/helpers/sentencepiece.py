"""A tiny SentencePiece tokenizer."""

from functools import cache

import tokenizers

from dataio.hub_tokenizer import HubTokenizer


@cache
def sentencepiece():
    """As Llama 2's: a start token, a space before every text, and bytes for what the vocabulary lacks."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab,", "▁a", "▁b", "ab"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b")]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, merges, byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.add_special_tokens(names[:3])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return HubTokenizer(inner.to_str(), {"bos_token": "<s>", "eos_token": "</s>"}, [], "")
