"""--question-template and --answer-template. A record's fields are their values, and are never rendered themselves."""

import re
from typing import Any, NoReturn

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, nodes

from config import UserError
from dataio.chat_template import compiled
from dataio.records import as_text, unpacked
from dataio.tables import Cells, Damaged


class Text(str):
    """Where a template expects a list, Jinja would take a text's letters for its items."""

    def __iter__(self) -> NoReturn:
        raise ValueError(f"{self[:40]!r} is a text and not a list; in a table, write a list as JSON")

    def __getitem__(self, key: Any) -> str:
        return super().__getitem__(key) if isinstance(key, slice) else next(iter(self))


class ListCell(list[Any]):
    text: str  # as it was written, which is how it is printed


def printed(value: object) -> object:
    return value if isinstance(value, Undefined) else as_text(value.text if isinstance(value, ListCell) else value)


def typed(value: Any, is_cell: bool) -> object:
    """A table holds only text, but a template needs lists to join and whole numbers to index them with."""
    if is_cell and isinstance(items := unpacked(value), list):
        listed = ListCell(items)
        listed.text = value
        return listed
    if is_cell and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return int(value)
    is_missing = value is None or value != value  # as NaN is
    return Text(as_text(value)) if is_missing or isinstance(value, str) else value


class RecordTemplate:
    def __init__(self, source: str, flag: str) -> None:
        self.flag = flag
        sandbox = compiled("")[0].environment.overlay(
            undefined=StrictUndefined, finalize=printed, trim_blocks=False, keep_trailing_newline=True
        )
        try:
            self.template = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise UserError(f"{flag} is not valid Jinja: {error}") from None
        tree = sandbox.parse(source)
        self.names = {node.name for node in tree.find_all(nodes.Name)}
        if "record" in self.names:  # as in record["Full name"]
            self.names |= {str(node.value) for node in tree.find_all(nodes.Const)}

    def render(self, record: dict[str, Any], where: str) -> str:
        values = {name: typed(record[name], isinstance(record, Cells)) for name in self.names & record.keys()}
        try:
            return self.template.render({"record": values} | values)
        except Exception as error:  # the template is the user's program
            fields = ", ".join(record)[:200] or "none"
            raise Damaged(f"{self.flag} fails on {where}: {error} (its fields: {fields})", record) from None
