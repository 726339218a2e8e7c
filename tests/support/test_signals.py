"""Ctrl-C and SIGTERM end a script tidily, wherever they land."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.cli import SCRIPTS, Terminated, run_script, signals_as_exceptions

import pytest
from prompt_toolkit import PromptSession
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from dataio import checkpoint
from workshop.terminal.chat_prompt import read_line

from helpers.common import ODD, ROOT, random_model, script
from helpers.data_files import chat_tokenizer
from helpers.processes import Terminal, posix

STOPS = pytest.mark.parametrize(("number", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")])


@pytest.fixture(autouse=True)
def hearing_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


PLACES = {
    "plain": lambda send: send(),
    "a callback from C, which drops it": lambda send: ctypes.CFUNCTYPE(None)(send)(),  # as in llvmlite
    "a class's body, which wraps it": lambda send: type("A", (), {"b": type("B", (), {"__set_name__": send})()}),
}


@STOPS
@pytest.mark.parametrize("place", PLACES)
def test_a_signal_unwinds_wherever_it_lands(number, word, place, capsys):
    def main():
        try:
            PLACES[place](lambda *_: signal.raise_signal(number))
            for _ in range(3000):
                time.sleep(0.01)
        finally:
            print("tidied")

    before = signal.getsignal(number), sys.unraisablehook
    with pytest.raises(SystemExit) as exit:
        run_script(main)
    assert exit.value.code == 128 + number and capsys.readouterr() == ("tidied\n", f"\n{word}\n")
    assert (signal.getsignal(number), sys.unraisablehook) == before


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        run_script(lambda: 1 / 0)


@pytest.fixture
def interrupted_import(tmp_path):
    """An environment in which Ctrl-C comes just as the first slow package is imported."""
    for name in ("torch", "numpy", "tokenizers"):
        (tmp_path / f"{name}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_ctrl_c_while_a_script_imports(name, interrupted_import):
    result = script(f"{name}.py", env=interrupted_import)
    assert (result.returncode, result.stderr) == (130, "\ninterrupted\n")


def test_a_program_that_imports_us_keeps_its_own_ctrl_c(tmp_path, interrupted_import):
    (tmp_path / "train.py").write_text(
        "import support.cli\ntry: import evaluate\nexcept KeyboardInterrupt: print('mine')"
    )
    assert script(tmp_path / "train.py", env=interrupted_import).stdout == "mine\n"


@posix
@pytest.mark.slow
@STOPS
@pytest.mark.parametrize("delay", [0, 0.013, 0.1])
def test_a_signal_while_the_fused_engine_decodes(number, word, delay):
    pytest.importorskip("numba")
    command = [sys.executable, ROOT / "generate.py", "--engine", "fused", "--device", "cpu", "--num-samples", "99999"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert any("tokens/s" in line for line in process.stderr)
        time.sleep(delay)
        process.send_signal(number)
        rest = process.stderr.read()
    assert process.returncode == 128 + number and rest.endswith(f"\n{word}\n") and "Error" not in rest


@pytest.mark.parametrize("keys", ["Hi", "Hi\r"])
def test_sigterm_at_the_prompt_is_not_raised_inside_asyncio(keys):
    """There it could strike between a task's leaving the queue and its running, and the loop would wait for it."""
    survived = []

    def send():
        signal.raise_signal(signal.SIGTERM)
        survived.append(True)

    with create_pipe_input() as pipe, signals_as_exceptions():
        session = PromptSession(input=pipe, output=DummyOutput())
        session.app.pre_run_callables.append(lambda: asyncio.get_running_loop().call_soon(send))
        pipe.send_text(keys)
        with pytest.raises(Terminated):
            read_line(session)
    assert survived


@posix
@pytest.mark.slow
@pytest.mark.parametrize("answering", [False, True])
def test_a_chat_outlives_ctrl_c_and_ends_on_sigterm(answering):
    model = random_model(ODD, vocab_size=257, max_seq_len=8192)
    checkpoint.write(checkpoint.pack(model, chat_tokenizer(), "Hello", "nothing"), Path("chat.pt"))
    screen = Terminal(*"--ckpt chat.pt --engine torch --chat --ignore-eos --max-new-tokens 4000".split())
    try:
        screen.type("")
        screen.type("Hi\r", "\n")
        screen.type("", "a")
        assert "finish: interrupted" in screen.type("\x03")
        screen.type("Hi\r" if answering else "Hi", "Hi")
        os.kill(screen.pid, signal.SIGTERM)
        screen.type("", "terminated")
        assert os.waitstatus_to_exitcode(os.waitpid(screen.pid, 0)[1]) == 143
    finally:
        os.close(screen.screen)
