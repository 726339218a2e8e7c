"""--question-template and --answer-template. A record's fields are their values, and are never rendered themselves."""

import re
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, nodes

from config import UserError
from dataio.chat_template import compiled
from dataio.records import as_text, unpacked
from dataio.tables import Cells, Damaged


class ListCell(list[Any]):
    text: str  # as it was written, which is how it is printed


def printed(value: object) -> object:
    return value if isinstance(value, Undefined) else as_text(value.text if isinstance(value, ListCell) else value)


def typed(cell: str) -> object:
    """A table holds only text, but a template needs lists to join and whole numbers to index them with."""
    if isinstance(value := unpacked(cell), list):
        listed = ListCell(value)
        listed.text = cell
        return listed
    if re.fullmatch(r"""(?s)\[['"].*['"]\]""", cell):
        raise ValueError("a cell holds a list that is not JSON, so save the table as JSON Lines")
    return int(cell) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", cell) else cell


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
        try:
            values = {name: value for name, value in record.items() if name in self.names}
            if isinstance(record, Cells):
                values = {name: typed(cell) for name, cell in values.items()}
            values = {name: "" if value is None or value != value else value for name, value in values.items()}  # NaN
            return self.template.render({"record": values} | values)
        except Exception as error:  # the template is the user's program
            fields = ", ".join(record)[:200] or "none"
            raise Damaged(f"{self.flag} fails on {where}: {error} (its fields: {fields})", record) from None
