"""The compiled engine on the device. As CUDA, its steps are captured as graphs and replayed.

On the stand-in they are not traced first. tests/workshop/engines/test_engines.py checks the tracing, on the CPU.
"""

import numpy as np
import pytest

from generate import Generator
from workshop.engines.compiled import Compiled

from helpers.common import complete
from standin import counting
from tiny import write_drafter, write_model

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture(autouse=True)
def no_compiler_needed(monkeypatch):
    monkeypatch.setattr(Compiled, "backend", "eager")


@pytest.mark.parametrize(
    ("family", "drafters"), [("ours", ["mtp", "dflash"]), ("llama-float32", ["smaller", "dflash-published"])]
)
def test_requests_and_turns_equal_the_cpus(family, drafters, kind):
    write_model(family)
    compiled = Generator.load("model", device=kind, engine="compiled")
    cpus = Generator.load("model", device="cpu", engine="torch")
    drafting = [{"draft": write_drafter(drafter, family), "draft_length": 3} for drafter in drafters]

    def assert_same(ours, theirs):
        assert (ours["ids"], ours.get("accepted")) == (theirs["ids"], theirs.get("accepted"))
        np.testing.assert_allclose(ours.get("logprobs", []), theirs.get("logprobs", []), atol=1e-3)

    # Each request has another prompt, so a graph that kept an earlier one's tokens or position would show.
    for prompt, options in zip(
        ["Hi", "A longer prompt than a block", "x"], [{"logprobs": True}, *drafting], strict=True
    ):
        with counting() as counts:
            meta = complete(compiled, prompt, **GREEDY, **options)
        assert_same(meta, complete(cpus, prompt, **GREEDY, **options))
        assert counts.operators and (counts.by_operator["replay"] > 0) == (kind == "cuda")

    chats = [generator.chat(logprobs=True, **GREEDY, **drafting[0]) for generator in (compiled, cpus)]
    for text in ("a", "bc"):
        assert_same(*(chat.send(text).finish() for chat in chats))


def test_16_bit_steps_are_near_the_cpus(kind):
    write_model("llama-bfloat16")
    logits = []
    for device, name in [(kind, "compiled"), ("cpu", "torch")]:
        engine = Generator.load("model", device=device, engine=name).target_engine
        cache = engine.new_cache(32)
        parts = [[5, 6, 7], [8], [9, 10, 11, 12], [13], [14, 15]]
        logits.append(np.concatenate([engine.step(part, cache, len(part)).logits for part in parts]))
    np.testing.assert_allclose(*logits, atol=0.1)
