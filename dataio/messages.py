"""Chat messages, from the forms that people write them in to the one that chat templates take."""

from typing import Any

from config import require

ROLES = {"developer": "system"}


def text_of(content: Any) -> Any:
    """Content may be a list of parts, as in OpenAI's API. Their texts are joined as they are."""
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        require(is_text, 'a message has a part that is not text; give only {"type": "text", "text": ...}')
    return "".join(part["text"] for part in content)


def plain(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    if isinstance(message.get("role"), str):
        message["role"] = ROLES.get(message["role"], message["role"])
    if "content" in message:
        message["content"] = text_of(message["content"])
    return message
