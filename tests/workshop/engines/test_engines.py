"""Every engine against the model itself, and the compiled one's graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from config import UserError
from workshop.checking.toys import toy_tokenizer
from workshop.engines.compiled import BLOCK, Compiled

from helpers.common import (
    ENGINES,
    ODD,
    SHAPES,
    block_network,
    complete,
    constant_table,
    generator_for,
    random_llama,
    random_model,
)

TOKENS = toy_tokenizer(*"abcdefg")
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 3}
PARTS = [1, 11, 1, 2, 3, 9, 17, 1, 3]  # 48 in all, which fills the context


@torch.inference_mode()
def check_against(model, engine, device):
    tokens, taps = torch.randint(8, (1, 48), device=device), (2, 0)
    (hidden, logits), cache = model.forward_trunk(tokens), engine.new_cache(48)

    def check(steps, states, logits):
        torch.testing.assert_close(
            torch.cat([torch.as_tensor(step.hidden) for step in steps], 1), states, atol=2e-4, rtol=0
        )
        np.testing.assert_allclose(np.concatenate([step.logits for step in steps]), logits[0].cpu(), atol=2e-4)

    def lists(tokens, parts):
        return [part.tolist() for part in tokens[0].split(parts)]

    check([engine.step(part, cache, len(part)) for part in lists(tokens, PARTS)], hidden, logits)
    np.testing.assert_allclose(engine.head(hidden[0]), logits[0].cpu(), atol=2e-4)
    cache.length = 0  # over stale rows
    tapped = [engine.step(part, cache, len(part), taps) for part in lists(tokens.flip(1), PARTS[::-1])]
    check(tapped, *model.forward_trunk(tokens.flip(1), taps=taps))
    for depth in range(model.cfg.n_mtp):
        cache, pairs = engine.new_cache(48, mtp=True), zip(hidden[0].split(PARTS), lists(tokens, PARTS), strict=True)
        steps, ends = (
            [engine.mtp_step(list(states), part, cache, depth) for states, part in pairs],
            np.cumsum(PARTS) - 1,
        )
        states, logits = model.mtp_forward(hidden, tokens, depth=depth)
        if depth == model.cfg.n_mtp - 1:
            steps, states = [step._replace(hidden=step.hidden[:, -1:]) for step in steps], states[:, ends]
        check(steps, states, logits[:, ends])


@pytest.mark.parametrize("family", ["ours", "llama"])
@pytest.mark.parametrize(("n_logits", "rows"), [(0, 0), (2, 2), (4, 3), (7, 3)])
def test_asking_for_more_logits_than_tokens_gives_them_all(family, n_logits, rows):
    model, tokens = random_model(ODD) if family == "ours" else random_llama(53), torch.tensor([[1, 2, 3]])
    everything = model.forward_trunk(tokens)[1]
    torch.testing.assert_close(model.forward_trunk(tokens, n_logits=n_logits)[1], everything[:, 3 - rows :])


def test_a_tap_is_the_state_after_that_many_layers():
    model, tokens = random_model(ODD), torch.randint(53, (2, 5))
    first, last = model.forward_trunk(tokens, taps=(0, 2))[0].unbind(2)
    torch.testing.assert_close((first, model.norm(last)), (model.embed.weight[tokens], model.forward_trunk(tokens)[0]))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", SHAPES)
def test_an_engines_steps_equal_one_pass_of_the_model(shape, engine):
    model = random_model(SHAPES[shape])
    check_against(model, generator_for(model, TOKENS, engine=engine).target_engine, "cpu")


@pytest.fixture
def graphs(monkeypatch):
    """Traces with no graph breaks allowed, and counts the graphs, but spares the minutes of generating code."""
    torch._dynamo.reset()
    monkeypatch.setattr(Compiled, "backend", counter := CompileCounter())
    return counter


@pytest.mark.parametrize(
    "build",
    [lambda: random_model(SHAPES["groups"], n_mtp=1), lambda: random_llama(8, torch.float32, **GRANITE)],
    ids=["ours", "llama"],
)
@pytest.mark.slow
def test_fixed_shapes_give_the_models_logits_from_two_graphs_each(build, graphs, device):
    model = build().to(device)
    check_against(model, Compiled(model, device), device)
    assert graphs.frame_count == 2 + 2 * model.cfg.n_mtp


@pytest.mark.slow
def test_nothing_compiles_once_a_request_has_begun(graphs, device):
    model = random_model(replace(ODD, vocab_size=8))
    compiled, plain = (generator_for(model, TOKENS, device=device, engine=engine) for engine in ("compiled", "torch"))
    compiled.draft_models["block"] = block_network("dflash", model).for_decoding()
    request = {"temperature": 0, "ignore_eos": True}
    complete(compiled, [1, 2, 3], **request)
    assert graphs.frame_count == 1
    first = compiled.stream([1], spec=True)
    assert graphs.frame_count == len(compiled.target_engine.steps) == 4
    first.finish()
    for prompt, draft in [([1], None), ([1, 2] * 9, "mtp"), ([3] * 4, "block"), ([2], "ngram")]:
        meta = complete(compiled, prompt, draft=draft, draft_length=draft and 3, **request)
        assert meta["ids"] == complete(plain, prompt, **request)["ids"] and meta["engine"] == "compiled"
    assert graphs.frame_count == len(compiled.target_engine.steps) == 4


@pytest.mark.parametrize("draft", ["ngram", "other"])
def test_auto_keeps_a_round_within_the_compiled_shape(draft, graphs):
    """Here every guess is sure and right, so on another engine rounds grow longer than that."""
    model = random_llama(8)
    model.head.zero_()
    longest = {}
    for engine in ("torch", "compiled"):
        generator = generator_for(model, TOKENS, constant_table([1] + [0] * 6), engine=engine)
        completion = generator.stream([1] * 9, draft=draft, temperature=0, min_tokens=39, max_new_tokens=39)
        completion.finish()
        longest[engine] = max(drafted for _, drafted, _ in completion.rounds)
    assert longest["compiled"] == BLOCK - 1 < longest["torch"]


@pytest.mark.slowest
@pytest.mark.skipif(" " in torch.__file__, reason="torch cannot link from a path with a space")
def test_generated_code_gives_the_models_logits(device):
    model = random_model(ODD, n_mtp=0).to(device)
    check_against(model, Compiled(model, device), device)


@pytest.mark.parametrize(
    "options", [{"engine": "torch"}, {"engine": "compiled"}, {"engine": None, "attn_impl": "naive"}]
)
def test_quantising_is_refused_where_it_would_be_dropped(options):
    with pytest.raises(UserError, match="--quantize"):
        generator_for(random_model(ODD), TOKENS, quantize="int8", **options)
