"""A conversation on a terminal."""

import asyncio
import re
import reprlib
import signal
from collections.abc import Callable

from prompt_toolkit import PromptSession

from config import UserError, require
from support.console import note
from support.settings import printable
from workshop.runtime.chat import Chat
from workshop.runtime.completion import Completion
from workshop.terminal.display import summary
from workshop.terminal.prompts import joined, read_prompt

HELP = """\
/read FILE  adds a text file to your next message
/clear      starts again, with the same system message
/help       shows this list
/exit       leaves, as Ctrl-D does
Ctrl-C stops an answer. To send a message that looks like a command, put a space before it."""
COMMAND = re.compile(r"/[A-Za-z?]+(?!\S)")  # which a path such as /usr/bin is not


def converse(chat: Chat, output: Callable[[Completion], None]) -> None:
    session: PromptSession[str] = PromptSession(">>> ")  # its history stays in memory
    files: list[str] = []  # the texts that wait for the next message
    note("/help lists the commands, Ctrl-C stops an answer, and Ctrl-D leaves")
    while True:
        try:
            line = read_line(session)
            command, _, argument = line.rstrip().partition(" ")
            if line.rstrip() == "/exit":
                return
            if line.rstrip() == "/clear":
                chat.clear()
                files.clear()
                note("the conversation is cleared")
            elif line.rstrip() == "/help":
                note(HELP)
            elif command == "/read":
                files.append(read_file(argument.strip()))
            elif line.strip():
                remedy = "/help lists them, and a space before it makes it a message"
                require(not COMMAND.match(line), f"{reprlib.repr(line)} is no command; {remedy}")
                message = joined(line, *files)
                files.clear()  # also if the message is refused, as they may be what makes it too long
                take_turn(chat, message, output)
        except KeyboardInterrupt:
            pass
        except UserError as error:
            note(f"error: {printable(str(error))}")
        except EOFError:
            return


def read_line(session: PromptSession[str]) -> str:
    """SIGTERM waits until the prompt has closed. Raised inside asyncio, it can leave the loop waiting for ever."""
    signals: list[int] = []

    async def close_on_signal() -> None:
        while not signals:
            await asyncio.sleep(0.1)
        if not session.app.is_done:
            session.app.exit()

    def watch() -> None:
        session.app.create_background_task(close_on_signal())

    on_sigterm = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        return session.prompt(pre_run=watch)
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        if signals:
            signal.raise_signal(signal.SIGTERM)


def read_file(name: str) -> str:
    """A terminal puts quotes around the name of a file that is dropped on it."""
    require(name and name != "-", "/read takes the name of a file")
    if name[0] == name[-1] and name[0] in "'\"":
        name = name[1:-1]
    try:
        text = read_prompt(name)
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}") from None
    note(f"{printable(name)} ({len(text):,} characters) will follow your next message")
    return text


def take_turn(chat: Chat, line: str, output: Callable[[Completion], None]) -> None:
    answer = chat.send(line)
    try:
        output(answer)
    except KeyboardInterrupt:
        answer.interrupt()
        output(answer)  # which ends the line, or gives the JSON of what there is
        if not answer.chunks:  # the message is taken back, as a model would imitate an empty answer
            del chat.messages[-2:]
    meta = answer.meta
    note(summary(meta).splitlines()[0])
    if "warning" in meta:
        note(f"warning: {meta['warning']}")
