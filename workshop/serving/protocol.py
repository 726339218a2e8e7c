"""What a request may say, as OpenAI's specification has it. A field is obeyed, or else it is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from workshop.runtime.scores import MOST_ALTERNATIVES

MOST_N = 16
MOST_STOPS = 64
# Fields that are not implemented, with the values that ask for nothing. So do null, false and an empty value.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
# Fields that change no answer, whatever they hold: they label a request, or speak of storing, caching or speed.
HARMLESS = {
    *("user", "metadata", "safety_identifier", "store", "service_tier", "prediction", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control", "cache_prompt"),
}
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "stop", "min_tokens", "ignore_eos", "think_budget"}
PENALTIES = {"frequency_penalty", "presence_penalty", "repetition_penalty"}

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
Stops = Annotated[
    list[Stop], Field(max_length=MOST_STOPS), BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)
]
T = TypeVar("T")
LongList = Annotated[list[T], Field(fail_fast=True)]  # a million errors would take seconds to list


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        self.message = message
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    def refuse_the_rest(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            asks_nothing = value is None or value is False or value in ("", [], {}, *NEUTRAL.get(name, ()))
            if not asks_nothing and name not in HARMLESS:
                message = f"{path}{name} is not supported by this server; leave it out"
                raise Refusal(400, message, path + name, "unsupported_parameter")


class StreamOptions(Strict):
    include_usage: bool | None = None


class Body(Strict):
    """What both routes take. From `top_k` on, the fields are this project's own."""

    model: str | None = None  # there is only one, whatever a client calls it
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops | None = None
    n: Annotated[int, Field(ge=1, le=MOST_N)] | None = None
    best_of: Count | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    think_budget: Count | None = None

    def sampling(self) -> dict[str, Any]:
        """The fields of `SampleConfig` that it sets, but for the seed and the limit."""
        given = self.model_dump(include=SAMPLING | PENALTIES, exclude_none=True)
        if given.get("top_p") == 0:  # which leaves only the best token
            given["top_p"] = 1e-300
        return given


class CompletionBody(Body):
    prompt: str | LongList[str] | LongList[int] | LongList[LongList[int]]
    echo: bool | None = None
    logprobs: Alternatives | None = None


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | LongList[TextPart] | None
    reasoning_content: str | None = None
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        return {"content": ""} | self.model_dump(include=set(Message.model_fields), exclude_none=True)


class ChatBody(Body):
    messages: Annotated[LongList[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None

    def template_options(self) -> dict[str, Any]:
        named = {"continue_final_message", "add_generation_prompt", "enable_thinking", "reasoning_effort"}
        return (self.chat_template_kwargs or {}) | self.model_dump(include=named, exclude_none=True)


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    try:
        body = kind.model_validate_json(data)
    except ValidationError as errors:
        # A union reports each of its members, and the one that got furthest is the one that was meant.
        first = errors.errors()[0]["loc"][:1]
        error = max((each for each in errors.errors() if each["loc"][:1] == first), key=lambda each: len(each["loc"]))
        steps = [str(step) for step in error["loc"] if str(step).isidentifier() or isinstance(step, int)]
        place = ".".join(step for step in steps if step != "str")
        raise Refusal(400, f"{place or 'the body'}: {error['msg']}", str(first[0]) if first else None) from None
    body.refuse_the_rest()
    if body.best_of not in (None, 1, body.n):
        raise Refusal(400, "best_of must equal n, as this server ranks no choices", "best_of", "unsupported_parameter")
    if body.stream_options:
        body.stream_options.refuse_the_rest("stream_options.")
    for number, message in enumerate(getattr(body, "messages", ())):
        message.refuse_the_rest(f"messages.{number}.")
        for index, part in enumerate(message.content if isinstance(message.content, list) else ()):
            part.refuse_the_rest(f"messages.{number}.content.{index}.")
    return body
