"""transformers and llama.cpp on our weights. Run alone, it checks that both say what we say.

pip install llama-cpp-python    # builds llama.cpp for this CPU, which takes some minutes
python -m benchmarks.peers --ckpt bundled
"""

import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from support.cli import Flags, run_script

import torch
import transformers

from config import LoadConfig, SampleConfig, require
from generate import Generator
from workshop.evaluation.prompt_sets import STORIES
from workshop.exporting.command import export

Decoder = Callable[[list[int], SampleConfig], list[int]]  # from a prompt to the tokens generated


def load_transformers(name: str, dtype: torch.dtype = torch.float32) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def with_transformers(model: Any, assistant: Any = None) -> Decoder:
    def decode(prompt: list[int], cfg: SampleConfig) -> list[int]:
        torch.manual_seed(cfg.seed)
        sampling = {"temperature": cfg.temperature, "top_k": cfg.top_k, "top_p": cfg.top_p} if cfg.temperature else {}
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=cfg.max_new_tokens, do_sample=bool(sampling),
            assistant_model=assistant, **sampling,
        )  # fmt: skip
        return output[0, len(prompt) :].tolist()

    return decode


def with_llama_cpp(model: Any) -> Decoder:
    def decode(prompt: list[int], cfg: SampleConfig) -> list[int]:
        model.reset()
        model.set_seed(cfg.seed)
        tokens, ids = model.generate(prompt, temp=cfg.temperature, top_k=cfg.top_k, top_p=cfg.top_p, min_p=0.0), []
        for token in itertools.islice(tokens, cfg.max_new_tokens):
            ids.append(token)
            if token == model.token_eos():
                break
        return ids

    return decode


def main() -> None:
    load = Flags(__doc__, LoadConfig).build(LoadConfig)
    require(importlib.util.find_spec("llama_cpp"), "this check needs llama.cpp; run: pip install llama-cpp-python")
    binding = importlib.import_module("llama_cpp")
    ckpt, greedy = load.ckpt or "bundled", SampleConfig(temperature=0, max_new_tokens=48)
    ours = Generator.load(ckpt, device=load.device, engine=load.engine, attn=load.attn, tokenizer=load.tokenizer)
    prompts = [*STORIES, "It's  12,345 o'clock!\n\n\t“雨” café 🙂"]
    expected = [ours.stream(text, temperature=0, max_new_tokens=greedy.max_new_tokens).finish() for text in prompts]
    with TemporaryDirectory() as folder:
        export(ckpt, "hf", Path(folder, "hf"))
        export(ckpt, "gguf", Path(folder, "model.gguf"))
        float32_cache = {"type_k": 0, "type_v": 0}
        llama = binding.Llama(f"{folder}/model.gguf", n_ctx=1024, n_threads=1, verbose=False, **float32_cache)
        peers = {
            "transformers": (
                transformers.AutoTokenizer.from_pretrained(f"{folder}/hf").encode,
                with_transformers(load_transformers(f"{folder}/hf")),
            ),
            "llama.cpp": (lambda text: llama.tokenize(text.encode()), with_llama_cpp(llama)),
        }
        for name, (encode, decode) in peers.items():
            tokens = sum(encode(text) == meta["prompt_ids"] for text, meta in zip(prompts, expected, strict=True))
            texts = sum(decode(meta["prompt_ids"], greedy) == meta["ids"] for meta in expected)
            print(f"{name}: of {len(prompts)} prompts, {tokens} have our tokens and {texts} our greedy continuation")
            require(tokens == texts == len(prompts), f"{name} differs")


if __name__ == "__main__":
    run_script(main)
