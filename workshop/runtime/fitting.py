"""Making a prompt fit the context. A bare text keeps its end and a chat its newest turns, but no message is cut."""

from bisect import bisect_left

from config import require
from dataio.bpe import Tokenizer
from dataio.prompts import ChatPrompt, chat_prompt, tokens_left_unread
from support.console import note


def require_room(ids: list[int], context: int, what: str) -> None:
    sizes = f"{what} makes a prompt of {len(ids):,} tokens and the context holds {context:,}"
    require(len(ids) < context, f"{sizes}; shorten it, or use a model with a longer context")


def without_oldest_turns(prompt: ChatPrompt, tokenizer: Tokenizer, keep: int, context: int) -> ChatPrompt:
    """As few whole turns go as will leave `keep` tokens. What precedes the first turn stays, and so does the last."""
    messages = prompt.messages
    starts = [i for i, message in enumerate(messages) if message.get("role") == "user"] or [0]

    def from_turn(start: int) -> ChatPrompt:
        return chat_prompt(messages[: starts[0]] + messages[start:], tokenizer, prompt.options)

    dropped = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: len(from_turn(start)) <= keep)
    shorter = from_turn(starts[dropped])
    require_room(shorter, context, "the last message, with any system message,")
    if dropped:
        note(f"the context is full, so the oldest {dropped} of {len(starts) - 1} turns were dropped")
    return shorter


def fitted(
    prompt: object, ids: list[int], tokenizer: Tokenizer, context: int, max_new_tokens: int
) -> tuple[list[int], int]:
    """The prompt's `ids` that stay, and how many went. If they leave room for a token, they all stay."""
    unread = tokens_left_unread(prompt, tokenizer) if isinstance(prompt, str) else 0
    if len(ids) + min(1, max_new_tokens) <= context:
        return ids, unread
    keep = context - max(1, min(max_new_tokens, context // 2))
    if isinstance(ids, ChatPrompt):
        shorter = without_oldest_turns(ids, tokenizer, keep, context)
        return shorter, len(ids) - len(shorter)
    total = unread + len(ids)
    note(f"warning: the prompt has {total:,} tokens and the context holds {context:,}; keeping its last {keep:,}")
    if ids[0] == tokenizer.bos_id != tokenizer.eos_id:  # a model that always saw its start token is lost without it
        ids[-keep] = ids[0]
    return ids[-keep:], total - keep
