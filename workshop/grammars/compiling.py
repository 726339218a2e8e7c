"""From a schema, a pattern or a Lark grammar to a `Grammar`. Any thread may compile, and no other waits for it."""

import re
import reprlib
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from config import GrammarConfig, require
from dataio.bpe import Tokenizer
from support.console import need
from workshop.grammars.schemas import json_rule, with_schema_read

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

LONGEST_PATTERN = 10_000
# Otherwise, where the text is forced, the mask would allow only the tokenizer's own way of splitting it.
EVERY_SPELLING = '%llguidance {"no_forcing": true}\n'


class Grammar(NamedTuple):
    """The texts that an answer may be. Any number of requests can share one."""

    tokenizer: Tokenizer
    shown: frozenset[int]  # the special tokens that count as their text; all others but the end tokens are illegal
    at_start: "LLMatcher"  # which each request copies


def grammar_for(cfg: GrammarConfig, tokenizer: Tokenizer) -> Grammar | None:
    if cfg.regex is not None:
        return regex_grammar(tokenizer, cfg.regex)
    return None if cfg.json_schema is None else json_grammar(tokenizer, with_schema_read(cfg).json_schema)


def json_grammar(tokenizer: Tokenizer, schema: Any) -> Grammar:
    return compiled(tokenizer, f"start: {json_rule(schema)}", (), "schema")


def regex_grammar(tokenizer: Tokenizer, pattern: str) -> Grammar:
    require(isinstance(pattern, str) and pattern, f"--regex is {reprlib.repr(pattern)} but must be some text")
    require(len(pattern) <= LONGEST_PATTERN, f"--regex may have {LONGEST_PATTERN:,} characters")
    require(not re.search(r"[\ud800-\udfff]", pattern), "--regex holds bytes that are not UTF-8")
    require(not pattern.replace("\\\\", "").endswith("\\"), "--regex ends in a lone backslash; write two to match one")
    escaped = need("llguidance", "grammar", "a regular expression").regex_to_lark(pattern, "d")  # \d is 0 to 9
    return compiled(tokenizer, f"start: /{escaped}/", (), "regular expression")


def lark_grammar(tokenizer: Tokenizer, lark: str, shown: tuple[str, ...] = ()) -> Grammar:
    """The special tokens that are spelt as in `shown` count as that text, in the grammar and in the answer."""
    return compiled(tokenizer, lark, shown, "grammar")


@lru_cache(maxsize=16)
def compiled(tokenizer: Tokenizer, lark: str, shown: tuple[str, ...], kind: str) -> Grammar:
    need("llguidance", "grammar", f"a {kind}")
    from llguidance import LLMatcher, LLParserLimits

    require(tokenizer.eos_ids, f"a {kind} needs a model with an end token, and this has none")
    special = {token: added.content for token, added in tokenizer.added.items() if added.special}
    shown_tokens = frozenset(token for token, text in special.items() if text in shown) - tokenizer.eos_ids
    trie = token_trie(tokenizer, frozenset(special.keys() - shown_tokens) | tokenizer.eos_ids)
    matcher = LLMatcher(trie, EVERY_SPELLING + lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # some faults show only now
    faults = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
    require(not faults, f"the {kind} cannot be enforced: {'; '.join(map(cause_in, faults))}")
    return Grammar(tokenizer, shown_tokens, matcher)


def cause_in(message: str) -> str:
    """llguidance's message on one line, without its quotation of our Lark and its advice on options that we fix."""
    message = re.split(r"\n +\d+ \| ", message)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*", "", message)
    message = message.replace("NoExtensionBias", "no text can go on from here").replace("<non-verbose/>", "")
    message = " ".join(message.split())
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"


class Vocabulary:
    """A tokenizer in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, special: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.tokens = tokenizer.spellings
        self.special_token_ids = sorted(special)
        self.eos_token_id = min(tokenizer.eos_ids)

    def __call__(self, text: bytes | str) -> list[int]:
        return self.tokenizer.encode(text if isinstance(text, str) else text.decode())


@lru_cache(maxsize=8)
def token_trie(tokenizer: Tokenizer, special: frozenset[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(Vocabulary(tokenizer, special)), eos_token=sorted(tokenizer.eos_ids))
