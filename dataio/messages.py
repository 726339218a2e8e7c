"""A chat message, from the forms that people write it in to the one that templates take.

A record's messages, a request's to the server and those given in Python all go through `plain`.
"""

from typing import Any

from config import UserError

ROLES = {"developer": "system", "human": "user", "gpt": "assistant"}
BARE_PROMPT = "prompt"  # the role of a text that its answer simply continues, with no chat template


class NotText(UserError):
    pass


def plain(message: dict[str, Any]) -> dict[str, Any]:
    """A message as chat templates take it: a `role` by its usual name, and `content` that is no list of parts."""
    message = dict(message)
    for usual, other in (("role", "from"), ("content", "value")):
        if message.get(usual) is None and other in message:
            message[usual] = message.pop(other)
    if isinstance(message.get("role"), str):
        message["role"] = ROLES.get(message["role"], message["role"])
    if is_list_of(message.get("content"), "type"):
        parts = message["content"]
        if not all(part["type"] == "text" and isinstance(part.get("text"), str) for part in parts):
            raise NotText('a message has a part that is not text; give only {"type": "text", "text": ...}')
        message["content"] = "".join(part["text"] for part in parts)
    return message


def is_list_of(value: object, *keys: str) -> bool:
    """Whether it is a list of dictionaries that each have one of these keys."""
    return isinstance(value, list) and all(isinstance(each, dict) and each.keys() & set(keys) for each in value)


def are_messages(value: object) -> bool:
    return is_list_of(value, "role", "from") and is_list_of(value, "content", "value", "tool_calls", "function_call")


def said(role: str, content: object) -> dict[str, Any]:
    return {"role": role, "content": content}


def is_learned(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0
