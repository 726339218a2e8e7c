"""Check a device against the CPU, time each engine on it, and print a short report.

    python -m benchmarks.device
    python -m benchmarks.device --device mps --engines torch
    python -m benchmarks.device --ckpt HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct

A check that crashes is reported, and the others still run. The exit status is 1 if any check fails.
"""

import importlib.util
import io
import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from support.cli import Flags, run_script

import numpy as np
import torch

import train
from benchmarks.speed import SAMPLING
from config import LoadConfig, SampleConfig, Settings, UserError, option, require
from dataio import behaviour
from decoding.engine import Engine, TopK, TorchEngine, narrowed
from decoding.probabilities import top_k
from generate import Generator
from support.console import progress_bar
from support.devices import pick_device
from workshop.checking.sampling import exact_for
from workshop.checking.statistics import ALPHA, chi_squared_p_value
from workshop.evaluation.conditions import machine
from workshop.evaluation.prompt_sets import STORIES
from workshop.exporting.command import export
from workshop.models.llama import Llama, LlamaConfig

PARTS = [20, 1, 5, 1, 9, 65]  # a prompt, plain steps, verify passes, and the case that `safe_keys` guards

Verdict = tuple[bool, str]
Decoder = Callable[[list[int], SampleConfig], list[int]]


@dataclass(frozen=True)
class DeviceConfig(Settings):
    """What to check."""

    device: str = option("auto", "cuda, cuda:N, mps or cpu; auto takes the GPU if there is one")
    ckpt: str = option("bundled", "as for generate.py")
    draft: str | None = option(None, "as for generate.py")
    engines: tuple[str, ...] = option((), "(default: torch and compiled, and on a CPU fused too)", nargs="+")
    prompts: int = option(len(STORIES), "English and Chinese openings to decode", min=1, max=len(STORIES))
    max_new_tokens: int = option(64, "for each", min=4)
    samples: int = option(1000, "completions for the distribution test", min=50)
    steps: int = option(12, "of training", min=2)


# ---- Checks ------------------------------------------------------------------------------------


def logits_in_parts(engine: Engine, tokens: list[int], parts: list[int]) -> np.ndarray:
    cache = engine.new_cache(len(tokens))
    pieces = (tokens[cache.length :][:size] for size in parts)
    return np.concatenate([engine.step(piece, cache, len(piece)).logits for piece in pieces if piece])


def tolerance(engine: Engine) -> float:
    return behaviour.tolerance(engine.new_cache(1).rows.dtype)


def check_logits(engine: Engine, reference: Engine, tokens: list[int]) -> Verdict:
    engine.prepare(len(tokens), speculative=True)
    expected = logits_in_parts(reference, tokens, [len(tokens)])
    error = behaviour.disagreement(logits_in_parts(engine, tokens, PARTS), expected)
    return bool(error <= tolerance(engine)), f"off by {error:.1e} of the largest"


def check_greedy(generator: Generator, cpu: Generator, prompts: list[list[int]], cfg: DeviceConfig) -> Verdict:
    """Rounding may decide a near-tie otherwise, so each token need only be the CPU's best to within the tolerance."""
    same, worst = 0, 0.0
    for prompt in prompts:
        greedy = partial(generator.stream, prompt, temperature=0, max_new_tokens=cfg.max_new_tokens)
        for ids in (greedy().finish()["ids"], greedy(draft=cfg.draft, draft_length=3).finish()["ids"]):
            text = prompt + ids[:-1]
            rows = logits_in_parts(cpu.target_engine, text, [len(text)])[-len(ids) :, : cpu.tokenizer.vocab_size]
            shortfall = (rows.max(1) - rows[range(len(ids)), ids]).max() / np.abs(rows).max()
            same, worst = same + (shortfall == 0), max(worst, shortfall)
    return bool(worst <= tolerance(generator.target_engine)), f"{same} of {2 * len(prompts)} texts are the CPU's"


def check_distribution(generator: Generator, cpu: Generator, cfg: DeviceConfig) -> Verdict:
    """Three tokens sampled speculatively on the device, against their exact probabilities on the CPU."""
    prompt = cpu.tokenizer.encode("One day, a little", bos=True)  # which can go on in several likely ways
    sampling = replace(SAMPLING, max_new_tokens=3)
    exact = exact_for(cpu, prompt, sampling, floor=5 / cfg.samples)
    stream = partial(generator.stream, prompt, draft=cfg.draft, draft_length=2, **asdict(sampling))
    seen = Counter(tuple(stream(sample=i).finish()["ids"]) for i in progress_bar(range(cfg.samples), leave=False))
    p_value = chi_squared_p_value(seen, exact)
    return p_value > ALPHA, f"chi-squared p-value {p_value:.2g}, from {cfg.samples:,} samples"


def check_ties(device: torch.device) -> Verdict:
    """Rows as wide as Qwen3's, and rounded so that many logits tie."""
    rows = torch.randn(1, 5, 151_936, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    found = narrowed(rows.to(device), TopK(50, rows.shape[-1]))
    same = sum(np.array_equal(best.tokens, top_k(row, 50)) for best, row in zip(found, rows[0].numpy(), strict=True))
    return same == len(found), f"{same} of {len(found)} rows give the host's tokens"


def check_sixteen_bits(device: torch.device, dtype: torch.dtype) -> Verdict:
    """A small random model of the Llama family. Grouped 16-bit attention has kernels, and faults, of its own."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    cfg = LlamaConfig.from_hf({"model_type": "llama", "vocab_size": 512, "num_hidden_layers": 2, **sizes})
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    model = Llama(cfg, {name: (("norm" in name) + draw(shape) / 16).to(dtype) for name, shape in cfg.shapes().items()})
    return check_logits(TorchEngine(model.to(device)), TorchEngine(model), list(range(sum(PARTS))))


def check_training(device: torch.device, steps: int) -> Verdict:
    """train.py's own run, from the same seed on both. CUDA trains in bfloat16, so the losses only stay close."""
    losses = []
    with TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        for name in (str(device), "cpu"):
            train.main(["--out", folder, "--device", name, "--steps", str(steps), "--evals", "1", "--batch-size", "2"])
            log = Path(folder, "log.jsonl").read_text("utf-8").splitlines()
            losses.append(np.array([json.loads(line)["loss"] for line in log]))
    ours, expected = losses
    error = np.abs(ours / expected - 1).max()
    return bool(error < 0.03), f"loss {ours[0]:.2f} to {ours[-1]:.2f}, within {error:.1%} of the CPU's"


def report(name: str, check: Callable[[], Verdict]) -> bool:
    try:
        passed, result = check()
    except Exception as error:  # whatever a device does wrong belongs in the report
        passed, result = False, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    print(f"| {name} | {'ok' if passed else 'FAILED'} | {result} |", flush=True)
    return passed


# ---- Timing ------------------------------------------------------------------------------------


def decode(generator: Generator, spec: bool, draft: str | None, prompt: list[int], cfg: SampleConfig) -> list[int]:
    return generator.stream(prompt, spec=spec, draft=draft if spec else None, **asdict(cfg)).finish()["ids"]


def in_transformers(name: str, cpu: Generator, device: torch.device) -> Decoder:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = torch.float32
    with TemporaryDirectory() as folder:
        if not isinstance(cpu.target_model, Llama):
            export(name, "hf", Path(folder, "hf"))
            name = str(Path(folder, "hf"))
        elif device.type != "cpu":
            dtype = cpu.target_model.embed.dtype  # as our torch engine computes
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    def decoder(prompt: list[int], cfg: SampleConfig) -> list[int]:
        torch.manual_seed(cfg.seed)
        ids = torch.tensor([prompt], device=device)
        sampling = {key: getattr(cfg, key) for key in ("max_new_tokens", "temperature", "top_k", "top_p")}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, **sampling)
        return output[0, len(prompt) :].tolist()

    return decoder


def race(decoders: dict[str, Decoder], prompts: list[list[int]], sampling: SampleConfig) -> dict[str, float]:
    """Tokens a second. The decoders take turns on each prompt, after a warm-up. Each waits for its last token."""
    tokens, seconds = dict.fromkeys(decoders, 0), dict.fromkeys(decoders, 0.0)
    for decoder in decoders.values():
        decoder(prompts[0], sampling)
    for seed, prompt in enumerate(progress_bar(prompts, leave=False)):
        for name, decoder in decoders.items():
            began = time.perf_counter()
            tokens[name] += len(decoder(prompt, replace(sampling, seed=seed)))
            seconds[name] += time.perf_counter() - began
    return {name: tokens[name] / seconds[name] for name in decoders}


def print_speeds(
    generators: dict[str, Generator], peer: Decoder | None, prompts: list[list[int]], cfg: DeviceConfig
) -> None:
    decoders: dict[str, Decoder] = {"transformers": peer} if peer else {}
    for name, generator in generators.items():
        decoders |= {name + " --spec" * spec: partial(decode, generator, spec, cfg.draft) for spec in (False, True)}
    rates = race(decoders, prompts, replace(SAMPLING, max_new_tokens=cfg.max_new_tokens))
    print(
        "\n| engine | plain, tokens/s | --spec, tokens/s | speed-up | plain over transformers |\n" + "| --- " * 5 + "|"
    )
    for name in generators:
        plain, spec = rates[name], rates[name + " --spec"]
        over_peer = f"{plain / rates['transformers']:.2f}" if peer else "not installed"
        print(f"| {name} | {plain:,.1f} | {spec:,.1f} | {spec / plain:.2f} | {over_peer} |")


def main(argv: list[str] | None = None) -> None:
    cfg = Flags(__doc__, DeviceConfig, argv=argv).build(DeviceConfig)
    device = pick_device(cfg.device)
    engines = cfg.engines or ("torch", "compiled", *["fused"] * (device.type == "cpu"))
    for engine in engines:
        LoadConfig(engine=engine)
    cpu = Generator.load(cfg.ckpt, device="cpu", engine="torch")
    cpu.drafter(cfg.draft, 2)  # a wrong name is the user's mistake, and not the device's
    prompts = [cpu.tokenizer.encode(text, bos=True) for text in STORIES[: cfg.prompts]]
    tokens = cpu.tokenizer.encode(" ".join(STORIES))[: min(sum(PARTS), cpu.target_model.cfg.max_seq_len)]
    about = machine(device)
    print(f"{cfg.ckpt} on {device} ({about['device_name']}), torch {torch.__version__}, {about['platform']}\n")

    print("| check | verdict | result |\n| --- | --- | --- |")
    passed = [report("top-k with ties", partial(check_ties, device))]
    for dtype in (torch.bfloat16, torch.float16):
        passed.append(report(f"attention in {dtype}", partial(check_sixteen_bits, device, dtype)))
    passed.append(report("training", partial(check_training, device, cfg.steps)))
    generators = {}
    for engine in engines:
        try:
            generator = Generator.load(cfg.ckpt, device=str(device), engine=engine)
        except UserError as error:  # such as a missing compiler
            print(f"| {engine} | not run | {error} |")
            continue
        checks = {
            "logits": partial(check_logits, generator.target_engine, cpu.target_engine, tokens),
            "greedy text": partial(check_greedy, generator, cpu, prompts, cfg),
            "distribution": partial(check_distribution, generator, cpu, cfg),
        }
        passed += [report(f"{engine}: {name}", check) for name, check in checks.items()]
        if all(passed[-len(checks) :]):  # the speed of a wrong result is of no interest
            generators[engine] = generator

    if generators:
        if device.type != "cpu":
            on_cpu = Generator.load(cfg.ckpt, device="cpu")
            generators[f"{on_cpu.target_engine.name}, on the CPU"] = on_cpu
        peer = in_transformers(cfg.ckpt, cpu, device) if importlib.util.find_spec("transformers") else None
        print_speeds(generators, peer, prompts, cfg)
    require(all(passed), f"{passed.count(False)} of {len(passed)} checks failed on {device}")


if __name__ == "__main__":
    run_script(main)
