"""What a request may say, as OpenAI's specification has it. A field is obeyed, or else it is refused by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError

from config import UserError
from dataio.messages import plain
from workshop.runtime.scores import MOST_ALTERNATIVES

MOST_N = 16
MOST_STOPS = 64
MOST_TOOLS = 128
# Fields that are not implemented, with the values that ask for nothing. So do null, false and an empty value.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
# Fields that change no answer, whatever they hold: they label a request, or speak of storing, caching or speed.
HARMLESS = {
    *("user", "metadata", "safety_identifier", "store", "service_tier", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control", "cache_prompt"),
    *("parsed", "parsed_arguments", "index"),  # which OpenAI's client adds to an answer, and then sends back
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
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]  # of a function; JSON spells it as it is
T = TypeVar("T")
LongList = Annotated[list[T], Field(fail_fast=True)]  # a million errors would take seconds to list


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        self.message = message
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def blaming(param: str, place: str | None = None) -> Iterator[None]:
    """A user's mistake in here gets a 400 that names this field, or a `place` within it."""
    try:
        yield
    except UserError as error:
        raise Refusal(400, f"{place or param}: {error}", param) from None


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    def refuse_the_rest(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            asks_nothing = value is None or value is False or value in ("", [], {}, *NEUTRAL.get(name, ()))
            if not asks_nothing and name not in HARMLESS:
                message = f"{path}{name} is not supported by this server; leave it out"
                raise Refusal(400, message, path + name, "unsupported_parameter")
        for name, value in vars(self).items():
            if isinstance(value, Strict):
                value.refuse_the_rest(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Strict):
                for index, each in enumerate(value):
                    each.refuse_the_rest(f"{path}{name}.{index}.")


class Tagged(Strict):
    """Its `type` says which of its other fields is given, if any is."""

    type: str

    def refuse_the_rest(self, path: str = "") -> None:
        super().refuse_the_rest(path)
        for name, value in vars(self).items():
            if name != "type" and (value is None) == (name == self.type):
                message = f"{path}{name} must be {'given' if value is None else 'left out'} for the type {self.type}"
                raise Refusal(400, message, path + name)


class StreamOptions(Strict):
    include_usage: bool | None = None


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Prediction(Strict):
    type: Literal["content"]
    content: str | LongList[TextPart]

    def text(self) -> str:
        return plain(self.model_dump())["content"]


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    given: dict[str, Any] = Field(default={"type": "object"}, alias="schema")  # pydantic has a `schema` of its own
    strict: bool | None = None  # every schema is enforced


class ResponseFormat(Tagged):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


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
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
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

    def answer_schema(self) -> dict[str, Any] | None:
        if not self.response_format or self.response_format.type == "text":
            return None
        return (self.response_format.json_schema or NamedSchema()).given

    def is_constrained(self) -> bool:
        return self.answer_schema() is not None


class CompletionBody(Body):
    prompt: str | LongList[str] | LongList[int] | LongList[LongList[int]]
    echo: bool | None = None
    logprobs: Alternatives | None = None


class Function(Strict):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # every schema is enforced


class Tool(Strict):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        function = self.function.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": "function", "function": function}


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[LongList[Tool], Field(max_length=MOST_TOOLS)]


class ToolChoice(Tagged):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class FunctionCall(Strict):
    name: Name
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(lambda text: "{}" if text == "" else text)]


class ToolCall(Strict):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | LongList[TextPart] | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: LongList[ToolCall] | None = None
    tool_call_id: str | None = None

    def refuse_the_rest(self, path: str = "") -> None:
        super().refuse_the_rest(path)
        if self.tool_calls and self.role != "assistant":
            raise Refusal(400, f"{path}tool_calls is only for the role assistant", "messages")
        if (self.tool_call_id is None) == (self.role == "tool"):
            raise Refusal(400, f"{path}tool_call_id must be given for the role tool, and for no other", "messages")
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise Refusal(400, f"{path}content: Field required", "messages")

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(include=set(Message.model_fields) - {"tool_calls"}, exclude_none=True)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return plain({"content": ""} | message)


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
    tools: Annotated[LongList[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None

    def is_constrained(self) -> bool:
        return bool(self.tools) or super().is_constrained()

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
        place = ".".join(step for step in steps if step != "str" and not step[0].isupper())  # nor a type's name
        raise Refusal(400, f"{place or 'the body'}: {error['msg']}", str(first[0]) if first else None) from None
    body.refuse_the_rest()
    if body.best_of not in (None, 1, body.n):
        raise Refusal(400, "best_of must equal n, as this server ranks no choices", "best_of", "unsupported_parameter")
    return body
