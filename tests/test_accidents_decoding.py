"""Signals, a damaged kernel cache, huge prompts, threads and forks cost nothing."""

import copy
import ctypes
import gzip
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from support.cli import SCRIPTS, run_script

import numpy as np
import pytest
from helpers import ENGINES, ODD, ROOT, byte_tokenizer, complete, generator_for, random_llama, random_model, script
from test_chat import Terminal

import distill
import evaluate
import generate
from config import UserError
from dataio import checkpoint, prompts
from dataio.bpe import Tokenizer
from dataio.chat_template import CHAT_TEMPLATE
from engines.errors import NotCompiled
from evaluation import prompt_sets
from model import MLA
from zoo import llama

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, rlimits or POSIX signals")
STOPS = pytest.mark.parametrize(("number", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")])


@pytest.fixture(autouse=True)
def hearing_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def python(code, **env):
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"} | env
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=400)


# ---- Signals -----------------------------------------------------------------------------------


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


def chat_tokenizer():
    tokenizer = copy.copy(byte_tokenizer())
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


# ---- The kernel cache --------------------------------------------------------------------------


def double(x):
    x[0] *= 2


@pytest.fixture
def doubled(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, with its cache in the test's folder."""
    monkeypatch.setattr(pytest.importorskip("numba").config, "CACHE_DIR", str(tmp_path))
    from engines import jit

    def run(may_compile, dtype=np.float32):
        with jit.compiling(may_compile):
            jit.entry_point(double)(x := np.array([21], dtype))
        return x.item()

    return run


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: bytes(len(b))])
def test_a_damaged_kernel_is_not_cached_and_is_made_again(doubled, tmp_path, suffix, damage):
    for may_compile in (False, True):
        assert doubled(True) == doubled(False) == 42
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(damage(file.read_bytes()))
        if may_compile:
            assert doubled(True) == doubled(False) == 42
        else:
            with pytest.raises(NotCompiled):
                doubled(False)


@posix
def test_a_full_disk_does_not_end_the_run_or_leave_a_wrong_kernel(doubled, tmp_path, capsys):
    import resource

    doubled(True, np.int64)
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    index.write_bytes(b"")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (code.stat().st_size // 2, limits[1]))  # an index fits, and code does not
    try:
        assert doubled(True) == doubled(True) == 42
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.count("the kernels cannot be kept") == 1
    assert list(index.parent.iterdir()) == [index]
    assert doubled(True) == doubled(False) == 42


# ---- Huge prompts ------------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["big.txt.gz", "big.jsonl.gz"])
@pytest.mark.parametrize(
    ("main", "flag"), [(evaluate.main, "--benchmarks"), (distill.main, "--prompts"), (generate.main, "--prompt-file")]
)
def test_a_file_counts_by_its_unpacked_size(small_checkpoint, name, main, flag):
    Path(name).write_bytes(gzip.compress(b'{"prompt": "') + gzip.compress(b"Once upon " * 100_000) * 300)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="over (50 MB|2,000,000 characters)"):
            main(["--ckpt", small_checkpoint, flag, name])
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


def test_parquet_counts_by_its_text(monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"prompt": ["Once upon " * 10] * 1001}), "big.parquet")
    monkeypatch.setattr(prompt_sets, "MAX_FILE", 100_000)
    assert os.path.getsize("big.parquet") < 10_000
    with pytest.raises(UserError, match="give fewer"):
        prompt_sets.load_questions("big.parquet", Path())


def test_too_many_short_prompts_are_refused(monkeypatch):
    monkeypatch.setattr(prompt_sets, "MAX_QUESTIONS", 10)
    Path("many.txt").write_text("a\n" * 11)
    with pytest.raises(UserError, match="10 prompts; give fewer"):
        prompt_sets.load_questions("many.txt", Path())


@pytest.mark.slow
def test_one_huge_prompt_is_counted_as_too_long_without_being_tokenised(small_checkpoint, monkeypatch, capsys):
    def encode(self, text, bos=False, real=Tokenizer.encode):
        assert len(text) <= 2_000_000
        return real(self, text, bos)

    monkeypatch.setattr(Tokenizer, "encode", encode)
    Path("one.txt").write_text("Once upon " * 4_800_000 + "\nHi\n")
    evaluate.main(["--ckpt", small_checkpoint, *"--benchmarks one.txt --engine torch --max-new-tokens 2".split()])
    assert "1 prompt(s) did not fit" in capsys.readouterr().err
    with pytest.raises(UserError, match="give a shorter prompt"):
        generate.main(["--ckpt", small_checkpoint, "--prompt-file", "one.txt"])


def test_a_huge_text_or_message_keeps_its_last_whole_characters(monkeypatch, capsys):
    monkeypatch.setattr(prompts, "MAX_TOKENISED", 8)
    tokenise = partial(prompts.tokenise_prompt, tokenizer=chat_tokenizer())
    assert tokenise("那年冬天") == tokenise("冬天")
    assert tokenise([{"role": "user", "content": "那年冬天"}]) == tokenise([{"role": "user", "content": "冬天"}])
    assert capsys.readouterr().err.count("has 12 bytes; reading only its last 8") == 2


# ---- Threads and forks -------------------------------------------------------------------------


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("family", ["deepseek", "llama"])
def test_threads_write_what_each_would_alone(engine, count, family):
    model = random_llama(257) if family == "llama" else random_model(ODD, vocab_size=257)
    generators = [generator_for(model, byte_tokenizer(), engine=engine) for _ in range(count)]

    def ids(i):
        return complete(generators[i % count], "abab", i, draft_length=2, max_new_tokens=9 + i, ignore_eos=True)["ids"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ids, range(8))) == list(map(ids, range(8)))


def test_steps_that_overlap_leave_the_model_as_it_was():
    """The second thread starts a step within the first one's, if it can, and ends it later."""
    model = random_model(ODD, vocab_size=257).train()
    engine, entered, left = generator_for(model, byte_tokenizer()).target_engine, threading.Event(), threading.Event()

    def second():
        with engine.decoding():
            entered.set()
            left.wait(60)
            return model.training

    with ThreadPoolExecutor(1) as pool:
        with engine.decoding():
            was_training = pool.submit(second)
            entered.wait(0.3)
        left.set()
    assert not was_training.result() and all(module.training for module in model.modules())
    assert not any(module.absorb for module in model.modules() if isinstance(module, MLA))


def test_a_short_request_never_shrinks_the_rope_table_under_a_long_one(monkeypatch):
    model, longer = random_llama(9), []

    def table(size, frequencies, real=llama.rope_table):
        if size == 4:
            longer.append(threading.Thread(target=model.new_cache, args=[40]))
            longer[0].start()
            longer[0].join(0.3)
        return real(size, frequencies)

    monkeypatch.setattr(llama, "rope_table", table)
    model.new_cache(4)
    longer[0].join()
    assert len(model.rope) == 40


DECODING = """
import os, signal, threading, generate
generator = generate.Generator.load(device="cpu", engine={!r})
def text(prompt="Once upon a time " * 40, tokens=8):
    return generator.stream(prompt, max_new_tokens=tokens, ignore_eos=True, draft_length=2).finish()["text"]
alone = text()
"""


FORKING = """
stepping = threading.Thread(target=generate.as_engine(generator.target_model).lock.acquire)  # as if caught in a step
stepping.start(), stepping.join()
if not os.fork():
    signal.alarm(60)
    print(text() == alone)
else:
    print(os.wait()[1])
"""


@posix
@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_forked_child_decodes(engine):
    result = python(DECODING.format(engine) + FORKING)
    assert result.stdout == "True\n0\n", result.stderr


BUSY = """
import time, torch
from engines import threads
for worker in list(threads.AWAKE):
    worker.result()
torch.set_num_threads(2)
threads.IDLE_YIELDS = -1  # no pause between steps, however long, sends a worker to sleep
engine, steps = generator.target_engine, []
cache = engine.new_cache(4)
def decode():  # with no operator of torch's, in which an ending Python may abort
    while True:
        cache.length = 0
        steps.append(engine.step([1, 2, 3, 4], cache, 0) and None)
(daemon := threading.Thread(target=decode, daemon=True)).start()
while len(steps) < 100 or not threads.AWAKE:
    time.sleep(0.01)
print(daemon.is_alive())
signal.alarm(20)  # which kills a Python that is still waiting for the workers
"""


@posix
@pytest.mark.slow
def test_a_daemon_thread_that_decodes_does_not_keep_python_from_ending():
    pytest.importorskip("numba")
    result = python(DECODING.format("fused") + BUSY)
    assert (result.returncode, result.stdout) == (0, "True\n") and "Traceback" not in result.stderr
