"""JSON schemas: reading one, and refusing those that could not be enforced exactly."""

import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from config import GrammarConfig, UserError, require
from dataio.files import open_text

MOST_CHARACTERS = 100_000  # of a schema as JSON on one line
MOST_LEVELS = 64  # of objects and lists inside one another
MOST_REFERRING = 750  # subschemas that hold a $ref at any depth; a chain of twice as many overflows llguidance's stack
EXACT = 2**53 - 1  # llguidance reads numbers as floats, which round a larger integer
TOO_DEEP = f"the schema is nested more than {MOST_LEVELS} levels deep; flatten it with $defs"

# With no choice of white space, a model cannot write it for ever, and all the punctuation is forced.
# Without the escape \/, a key has one spelling, so a listed property cannot come back as an additional one.
LAYOUT = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "json_allowed_escapes": 'nrbtf\\"u',
}
NEGATED_CLASS = re.compile(r"\\[DW]|\[\^[^\]]{0,200}\\[dw]")  # some take those for ASCII alone, and some do not
HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")  # their keys are the user's, and no keywords
HOLD_DATA = ("const", "enum", "default", "examples")
WRAPPERS = ("schema", "parameters")  # as OpenAI's requests have it, for an answer and for a tool
BESIDE_WRAPPERS = ("name", "description", "strict")


def with_schema_read(cfg: GrammarConfig) -> GrammarConfig:
    """With the schema in the place of its file's name."""
    if not isinstance(cfg.json_schema, str | Path):
        return cfg
    schema = read_schema(cfg.json_schema)
    json_rule(schema)  # so that a command refuses it before the model is loaded
    return GrammarConfig(json_schema=schema)


def read_schema(name: str | Path) -> Any:
    is_text = str(name).lstrip().startswith("{")
    require(not is_text, "--json-schema takes the name of a file, or in Python a dict, and not the schema's text")
    most = 10 * MOST_CHARACTERS  # a file is usually indented
    with open_text(Path(name).expanduser(), remedy="save it as UTF-8") as file:
        text = file.read(most + 1)
    require(len(text) <= most, f"{name} is too large; a schema may have {MOST_CHARACTERS:,} characters")
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{name} is not JSON: {error}") from None
    except RecursionError:
        raise UserError(TOO_DEEP) from None


def json_rule(schema: Any) -> str:
    """The body of a Lark rule that matches the JSON values which the schema allows."""
    require(schema is not False, "the schema is false, which no value satisfies")
    schema = {} if schema is True else schema
    require(isinstance(schema, dict), f"the schema is {reprlib.repr(schema)} but must be a JSON object")
    for key in WRAPPERS:
        is_wrapped = key in schema and schema.keys() <= {key, *BESIDE_WRAPPERS}
        require(not is_wrapped, f'the schema stands under "{key}", where it would be ignored; give that part alone')
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"the schema is not JSON: {error}") from None
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    require(len(text) <= MOST_CHARACTERS, f"the schema has {len(text):,} characters, and may have {MOST_CHARACTERS:,}")
    require(not deeper_than(MOST_LEVELS, schema), TOO_DEEP)
    schema = json.loads(text)  # a copy to change
    parts = list(parts_of(schema))
    referring = sum('"$ref"' in json.dumps(part) for part in parts)
    require(referring <= MOST_REFERRING, f"{referring} parts of the schema hold a $ref, and {MOST_REFERRING} may")
    for part in parts:
        narrow_range(part)
        require_exact(part)
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT})  # the schema's own options could allow approximation


def deeper_than(levels: int, value: Any) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(deeper_than(levels - 1, each) for each in inner)


def parts_of(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and every schema inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from parts_of(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in HOLD_NAMES and isinstance(value, dict):
                yield from parts_of(list(value.values()))
            elif keyword not in HOLD_DATA:
                yield from parts_of(value)


def narrow_range(part: dict[str, Any]) -> None:
    """A 64-bit integer's range, which many schemas state, is kept to by allowing less."""
    for keyword, bound in part.items():
        if keyword in ("maximum", "exclusiveMaximum") and type(bound) is int:
            part[keyword] = min(bound, EXACT)
        elif keyword in ("minimum", "exclusiveMinimum") and type(bound) is int:
            part[keyword] = max(bound, -EXACT)


def require_exact(part: dict[str, Any]) -> None:
    """llguidance itself refuses the keywords that it lacks. These it would take, and then let a wrong value through."""
    reference = part.get("$ref")
    if isinstance(reference, str) and not reference.startswith("#"):
        raise UserError(f"the schema's $ref {reference[:200]} points outside it; nothing is fetched, so use $defs")

    require("draft-03" not in str(part.get("$schema")), "the schema's $schema is draft-03; use draft-04 or a later one")

    for keyword in ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"):
        integers: list[str] = []
        if keyword in part:
            json.loads(json.dumps(part[keyword]), parse_int=integers.append)
        require(all(abs(int(each)) <= EXACT for each in integers), f"the schema's {keyword} is beyond {EXACT:,}")

    patterns = part.get("patternProperties")
    for pattern in [part.get("pattern"), *(patterns if isinstance(patterns, dict) else ())]:
        if isinstance(pattern, str) and NEGATED_CLASS.search(pattern.replace("\\\\", "")):
            remedy = "write the characters out, as in [^0-9]"
            raise UserError(f"the schema's pattern negates \\d or \\w, which validators read differently; {remedy}")

    least = part.get("minProperties")
    required = part.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > max(1, named):
        raise UserError("the schema's minProperties cannot be enforced, as a key could repeat; list them as required")

    step = part.get("multipleOf")
    if isinstance(step, float) and not (1024 * step).is_integer():
        raise UserError(f"the schema's multipleOf {step} is not exact in floating point; use an integer, or an enum")
