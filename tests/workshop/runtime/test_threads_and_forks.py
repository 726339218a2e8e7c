"""Threads may share a generator, and a forked child can decode."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from model import MLA
from workshop.models import llama

from helpers.common import ENGINES, ODD, byte_tokenizer, complete, generator_for, random_llama, random_model
from helpers.processes import posix, python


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
from decoding.engine import TorchEngine
stepping = threading.Thread(target=TorchEngine.lock.acquire)  # as if caught in a step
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
from workshop.engines.fused import threads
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
