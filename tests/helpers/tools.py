"""A tokenizer whose template takes tools, and a model that says what it is told to."""

import json

import numpy as np
import tokenizers

from dataio.hub_tokenizer import HubTokenizer
from workshop.checking.toys import TableModel

from helpers.common import byte_tokenizer, generator_for

TEACHING = '<tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>'
CALLS = (
    "{% for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
)
TEMPLATE = (
    "{% if tools %}{% for tool in tools %}{{ tool | string }}{% endfor %}" + TEACHING + "{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|im_end|>{% endfor %}<|im_start|>"
)
WITHOUT_CALLS = TEMPLATE.replace(CALLS, "")  # as SmolLM3's is


def tool_tokenizer(template=TEMPLATE, tags="added"):
    """The tags of a call are `added` tokens, `special` ones, or else split into bytes."""
    inner = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    if tags != "split":
        inner.add_tokens(
            [tokenizers.AddedToken(tag, special=tags == "special") for tag in ("<tool_call>", "</tool_call>")]
        )
    return HubTokenizer(inner.to_str(), {"chat_template": template, "eos_token": "<|im_end|>"}, [], "test")


def scripted(tokenizer):
    """After `say(script)` its model wants each token of that in its place, or else to end. Other tokens are random."""
    start = tokenizer.inner.token_to_id("<|im_start|>")
    script = []

    def table(tokens):
        place = tokens[::-1].index(start) if start in tokens else 0
        logits = np.random.default_rng(place).normal(0, 1, tokenizer.vocab_size).astype(np.float32)
        logits[tokenizer.eos_id] = 30
        logits[script[place : place + 1]] = 60
        return logits

    def say(text):
        script[:] = tokenizer.encode(text)

    model = TableModel(table, tokenizer.vocab_size, context=2000)
    model.table = table  # with no cache, as the script changes
    generator = generator_for(model, tokenizer)
    generator.say = say
    return generator


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
