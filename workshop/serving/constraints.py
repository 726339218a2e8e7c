"""What a request's `response_format`, `tools` and `tool_choice` allow its answer to be, as one grammar."""

from typing import Any

from config import UserError, require
from dataio.bpe import Tokenizer
from workshop.grammars.compiling import Grammar, json_grammar
from workshop.grammars.schemas import json_rule
from workshop.serving.protocol import Body, ChatBody, Function, Refusal, ToolChoice, blaming
from workshop.serving.tool_format import NO_ARGUMENTS, calls_grammar

# With only these keywords, a schema names no argument outside its `properties`.
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def arguments_schema(function: Function) -> dict[str, Any]:
    """JSON Schema allows any key that is not listed. A function would fail on one, so its schema must ask for that."""
    schema = {"type": "object"} | (function.parameters or NO_ARGUMENTS)
    require(schema["type"] == "object", 'the parameters must be a schema of the type "object"')
    listed = schema.get("properties")
    required = schema.get("required", [])
    if schema.keys() <= PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list):
        schema["additionalProperties"] = any(str(name) not in listed for name in required)
    return schema


def chosen_tools(body: ChatBody) -> tuple[list[str], bool]:
    """The names of those that may be called, and whether one must be."""
    names = [tool.function.name for tool in body.tools or ()]
    choice = body.tool_choice
    if not isinstance(choice, ToolChoice):
        require(names or choice != "required", '"required" needs tools; give some')
        return [] if choice == "none" else names, choice == "required"
    if choice.type == "function":
        assert choice.function
        chosen = [choice.function.name]
        required = True
    else:
        assert choice.allowed_tools
        chosen = [tool.function.name for tool in choice.allowed_tools.tools]
        required = choice.allowed_tools.mode == "required"
    for name in chosen:
        require(name in names, f"{name} is not among the tools")
    require(chosen or not required, '"required" needs tools; allow some')
    return chosen, required


def answer_grammar(body: Body, tokenizer: Tokenizer) -> Grammar:
    """For a body that `is_constrained`. Compiling may take a while."""
    answer = None
    if (schema := body.answer_schema()) is not None:
        with blaming("response_format"):
            grammar = json_grammar(tokenizer, schema)
            answer = json_rule(schema)
        if not isinstance(body, ChatBody) or not body.tools:
            return grammar
    assert isinstance(body, ChatBody) and body.tools
    names, required = chosen_tools(body)
    is_named = isinstance(body.tool_choice, ToolChoice) and body.tool_choice.type == "function"
    several = body.parallel_tool_calls is not False and not is_named
    functions = [tool.function for tool in body.tools if tool.function.name in names]
    try:
        arguments = {function.name: json_rule(arguments_schema(function)) for function in functions}
        return calls_grammar(tokenizer, arguments, required, several, answer)
    except UserError as error:
        for function in functions:  # to name the one at fault
            with blaming("tools", f"tools: {function.name}"):
                json_grammar(tokenizer, arguments_schema(function))
        raise Refusal(400, f"tools: {error}", "tools") from None
