"""What you read is what runs: edited copies of the source, among them the exercises of docs/9-change-the-model.md."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import export
import model as model_py
from config import PRESETS, UserError
from dataio import synthetic
from dataio.behaviour import nudged
from workshop.checking.toys import toy_tokenizer
from workshop.models import stock
from workshop.models.deepseek_hf import hf_config, to_hf

from helpers import warm
from helpers.common import ENGINES, ODD, ROOT, SHAPES, generator_for, random_model
from helpers.edits import CHAPTER, EXERCISES, QUIET_EDITS, edit_in_place, edits_of

TOKENS = toy_tokenizer(*"abcdefg")
SMALL = "--dim 32 --n-layers 2 --max-seq-len 64 --vocab-size 400 --steps 30 --evals 1 --device cpu --data stories.txt"


def edited_model(folder, *edits):
    """A folder with an edited model.py, for a script to import in place of the checkout's."""
    source = (ROOT / "model.py").read_text("utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    folder.mkdir()
    (folder / "model.py").write_text(source, "utf-8")
    return folder


def python(edited, code):
    (edited / "program.py").write_text(code, "utf-8")
    return warm.run(edited / "program.py", imports_first=[edited, ROOT])


GREEDY = """
import json, sys, torch, generate
generator = generate.Generator.load("checkpoints", device="cpu", engine="torch")
ids = generator.tokenizer.encode("Once upon a time", bos=True)
for _ in range(45):
    ids.append(int(generator.target_model(torch.tensor([ids]))[0, -1].argmax()))
print(json.dumps(ids[-45:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("exercise", EXERCISES)
def test_an_exercise_trains_decodes_as_edited_and_is_refused_where_it_cannot(exercise, tmp_path):
    pytest.importorskip("numba")
    edited = edited_model(tmp_path / "edited", *edits_of(exercise))
    script = partial(warm.run, imports_first=[edited])
    synthetic.write_stories(Path("stories.txt"), count=60)
    assert script(ROOT / "train.py", *SMALL.split()).returncode == 0
    expected = json.loads(python(edited, GREEDY).stdout)

    flags = ["--prompt", "Once upon a time", *"--temperature 0 --max-new-tokens 45 --ignore-eos --device cpu".split()]
    result = script(ROOT / "generate.py", *flags, "--compare", "--json", "--draft-length", 3, "--num-samples", 1)
    assert [json.loads(line)["ids"] for line in result.stdout.splitlines()] == [expected] * 2
    assert "torch engine on cpu" in result.stderr
    fallback = python(
        edited, "import generate; print(generate.Generator.load('checkpoints', device='cpu').target_engine.name)"
    )
    assert fallback.stdout == "torch\n" and "using the torch engine, as model.py" in fallback.stderr

    for name, flags in [("generate.py", "--engine fused --device cpu"), ("export.py", "--format gguf")]:
        refused = script(ROOT / name, *flags.split())
        assert refused.returncode == 1 and re.match(r"error: .*model\.py", refused.stderr.splitlines()[-1])
    assert not Path("exported").exists()


def test_the_chapter_has_three_exercises_and_its_check_catches_the_broken_window(tmp_path):
    assert len(EXERCISES) == 3
    ((old, new),), (check,) = edits_of("a sliding window"), re.findall(r"```python\n(.*?)```", CHAPTER, re.DOTALL)
    assert "agree" in python(edited_model(tmp_path / "right", (old, new)), check).stdout
    broken = edited_model(tmp_path / "wrong", (old, new.replace("tril(start - 32)", "tril(-32)")))
    assert "AssertionError" in python(broken, check).stderr


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_drafts_with_the_class_in_generate_py(engine, monkeypatch):
    def propose(*_):
        raise ZeroDivisionError

    monkeypatch.setattr("generate.MTPDrafter.propose", propose)
    with pytest.raises(ZeroDivisionError):
        generator_for(random_model(ODD), TOKENS, engine=engine).stream([1, 2], spec=True).finish()


def test_the_activation_is_written_once(monkeypatch):
    model, tokens = random_model(ODD), torch.randint(53, (1, model_py.MoE.FEW_TOKENS + 1))
    unedited = model(tokens)
    edit_in_place(monkeypatch, *QUIET_EDITS["activation"])
    torch.testing.assert_close(model(tokens)[:, :-1], model(tokens[:, :-1]), atol=1e-4, rtol=0)
    assert (model(tokens) - unedited).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("edit", QUIET_EDITS)
def test_the_fused_engine_notices_an_edit_that_changes_no_weight(edit, monkeypatch, capsys):
    pytest.importorskip("numba")
    model = random_model(SHAPES["groups"]).bfloat16().float()
    edit_in_place(monkeypatch, *QUIET_EDITS[edit])
    assert generator_for(model, TOKENS, engine=None).target_engine.name == "torch"
    assert "gives other logits" in capsys.readouterr().err
    for asked in ({"engine": "fused"}, {"engine": None, "quantize": "int8"}):
        with pytest.raises(UserError, match="would run another model"):
            generator_for(model, TOKENS, **asked)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("spread", [1, 1e-7, 0])
def test_the_check_is_quiet_on_unedited_models_even_with_tied_routers(spread, quantize):
    pytest.importorskip("numba")
    for seed, shape in enumerate([*SHAPES.values(), PRESETS["tiny"][0]] * 3):
        model = random_model(shape, seed, max_seq_len=[4, 48, 300][seed % 3])
        for router in model.routers():
            router.weight.copy_(router.weight[0] + spread * router.weight)
            router.bias.zero_()
        if seed % 2:
            model.bfloat16()
        before = {name: weight.clone() for name, weight in model.train().state_dict().items()}
        assert generator_for(model, TOKENS, engine=None, quantize=quantize).target_engine.name == "fused"
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("edit", QUIET_EDITS)
def test_exports_refuse_an_edit_that_changes_no_weight(edit, monkeypatch, small_checkpoint):
    edit_in_place(monkeypatch, *QUIET_EDITS[edit])
    with pytest.raises(UserError, match="no longer computes"):
        export.main(["--ckpt", small_checkpoint])
    assert not Path("exported").exists()


@pytest.mark.slow
def test_a_resized_rope_table_never_reaches_the_kernels(capsys):
    pytest.importorskip("numba")
    model = random_model(ODD)
    model.rope = torch.cat([model.rope, model.rope], dim=1)
    assert (
        generator_for(model, TOKENS, engine=None).target_engine.name == "torch"
        and "RoPE table" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "edit",
    [
        QUIET_EDITS["window"],
        ("causal_mask(start, count, x), [", "causal_mask(start, count, x).flip(1) - torch.arange(self.length), ["),
    ],
)
def test_the_compiled_engine_refuses_a_changed_mask(edit, monkeypatch):
    edit_in_place(monkeypatch, *edit)
    monkeypatch.setattr("workshop.engines.compiled.Compiled.backend", "eager")
    with pytest.raises(UserError, match="causal mask"):
        generator_for(random_model(ODD, max_seq_len=200), TOKENS, engine="compiled")


@pytest.mark.parametrize("shape", SHAPES)
def test_an_added_or_resized_weight_is_named(shape):
    model = random_model(SHAPES[shape])
    assert stock.changed_weights(model) is stock.changed_arithmetic(model.cfg, with_mtp=True) is None
    model.blocks[1].attn.out = model_py.Linear(3, 3)
    assert stock.changed_weights(model) == "model.py resizes the weight blocks.1.attn.out.weight"
    model.blocks[0].attn.gate = model_py.Linear(3, 3)
    assert stock.changed_weights(model) == "model.py adds the weight blocks.0.attn.gate.weight"


def test_the_probes_results_for_the_trunk_are_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    model = stock.probe_model(ODD)
    Path("probe").mkdir()
    Path("probe/config.json").write_text(json.dumps(hf_config(model.cfg)))
    weights = {name: weight.clone() for name, weight in to_hf(nudged(model, 0).state_dict(), model.cfg).items()}
    pytest.importorskip("safetensors.torch").save_file(weights, "probe/model.safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("probe", experts_implementation="eager")
    trunk = SimpleNamespace(
        cfg=replace(model.cfg, n_mtp=0),
        forward_trunk=lambda tokens, *_, **__: (theirs.model(tokens).last_hidden_state, None),
        with_logits=lambda states, _: (states, theirs.lm_head(states)),
    )
    (results,) = stock.probe_results(trunk, 0)
    assert results.tolist() == pytest.approx(stock.PROBE_RESULTS[0][0], abs=2e-4)
