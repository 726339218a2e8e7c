"""The folded and the compiled engine against the model itself. tests/test_fused.py has the third."""

from dataclasses import replace

import pytest
import torch
from helpers import ODD, SHAPES, block_network, complete, generator_for, random_llama, random_model, toy_tokenizer
from torch._dynamo.testing import CompileCounter

from config import UserError
from engines import for_request, start_engine
from engines.compiled import Compiled
from engines.folded import FoldedBlock

TOKENS = toy_tokenizer(*"abcdefg")
PARTS = [1, 11, 1, 2, 3, 9, 17, 1, 3]  # 48 in all, which fills the context


@torch.inference_mode()
def check_against(model, engine, device):
    tokens, taps = torch.randint(8, (1, 48), device=device), (2, 0)
    (hidden, logits), cache = model.forward_trunk(tokens), engine.new_cache(48)

    def check(steps, expected):
        joined = tuple(torch.cat(parts, dim=1) for parts in zip(*steps, strict=True))
        torch.testing.assert_close(joined, expected, atol=2e-4, rtol=0)

    check([engine.forward_trunk(part, cache) for part in tokens.split(PARTS, 1)], (hidden, logits))
    cache.length = 0  # over stale rows
    tapped = [engine.forward_trunk(part, cache, taps=taps) for part in tokens.flip(1).split(PARTS[::-1], 1)]
    check(tapped, model.forward_trunk(tokens.flip(1), taps=taps))
    for depth in range(model.cfg.n_mtp):
        cache, pairs = engine.new_cache(48, mtp=True), zip(hidden.split(PARTS, 1), tokens.split(PARTS, 1), strict=True)
        check(
            [engine.mtp_forward(*pair, cache, depth) for pair in pairs], model.mtp_forward(hidden, tokens, depth=depth)
        )


def test_a_tap_is_the_state_after_that_many_layers():
    model, tokens = random_model(ODD), torch.randint(53, (2, 5))
    first, last = model.forward_trunk(tokens, taps=(0, 2))[0].unbind(2)
    torch.testing.assert_close((first, model.norm(last)), (model.embed.weight[tokens], model.forward_trunk(tokens)[0]))


@pytest.mark.parametrize("shape", SHAPES)
def test_folded_logits_equal_the_models(shape):
    model = random_model(SHAPES[shape], kv_rank=22)
    view = for_request(model, None)
    assert isinstance(view.blocks[0], FoldedBlock) and for_request(model, None) is view
    check_against(model, view, "cpu")
    model.blocks[1].attn.out.weight.data.mul_(-1)  # as further training would
    check_against(model, for_request(model, None), "cpu")


def test_the_model_itself_runs_when_a_path_is_named_or_folding_would_not_do():
    hooked = random_model(ODD)
    hooked.blocks[1].mlp.router.register_forward_hook(lambda *_: None)
    for model in (hooked, random_model(ODD, kv_rank=21), random_model(ODD).double()):
        assert for_request(model, None) is model
    model = random_model(ODD)
    assert for_request(model, "absorb") is model is generator_for(model, TOKENS).model


@pytest.fixture
def graphs(monkeypatch):
    """Traces with no graph breaks allowed, and counts the graphs, but spares the minutes of generating code."""
    torch._dynamo.reset()
    monkeypatch.setattr(Compiled, "backend", counter := CompileCounter())
    return counter


@pytest.mark.parametrize(
    "build", [lambda: random_model(SHAPES["groups"], n_mtp=1), lambda: random_llama(8)], ids=["ours", "llama"]
)
def test_fixed_shapes_give_the_models_logits_from_two_graphs_each(build, graphs, device):
    model = build().to(device)
    check_against(model, start_engine(model, "compiled", device), device)
    assert graphs.frame_count == 2 + 2 * model.cfg.n_mtp


def test_nothing_compiles_once_a_request_has_begun(graphs, device):
    model = random_model(replace(ODD, vocab_size=8))
    compiled, plain = (generator_for(model, TOKENS, device=device, engine=engine) for engine in ("compiled", "torch"))
    compiled.draft_models["block"] = block_network("dflash", model).for_decoding()
    request = {"temperature": 0, "ignore_eos": True}
    complete(compiled, [1, 2, 3], **request)
    assert graphs.frame_count == 1
    first = compiled.stream([1], spec=True)
    assert graphs.frame_count == len(compiled.model.steps) == 4
    first.finish()
    for prompt, draft in [([1], None), ([1, 2] * 9, "mtp"), ([3] * 4, "block"), ([2], "ngram")]:
        meta = complete(compiled, prompt, draft=draft, draft_length=draft and 3, **request)
        assert meta["ids"] == complete(plain, prompt, **request)["ids"] and meta["engine"] == "compiled"
    assert graphs.frame_count == len(compiled.model.steps) == 4


@pytest.mark.slow
@pytest.mark.skipif(" " in torch.__file__, reason="torch cannot link from a path with a space")
def test_generated_code_gives_the_models_logits(device):
    model = random_model(ODD, n_mtp=0).to(device)
    check_against(model, start_engine(model, "compiled", device), device)


@pytest.mark.parametrize(
    "options", [{"engine": "torch"}, {"engine": "compiled"}, {"engine": None, "attn_impl": "naive"}]
)
def test_quantising_is_refused_where_it_would_be_dropped(options):
    with pytest.raises(UserError, match="--quantize"):
        generator_for(random_model(ODD), TOKENS, quantize="int8", **options)
