"""llama.cpp's own command-line programs, as contestants. docs/measurements.md says how to build them."""

import json
import re
import subprocess
from pathlib import Path

import gguf

from benchmarks.timing import Lap
from config import SampleConfig, require


class LlamaCpp:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(self, program: str, *arguments: object, ending: str = "") -> str:
        """Its output. A short run may exit before its logging thread has written `ending`, and is then repeated."""
        command = [str(self.folder / program), *map(str, arguments)]
        for _ in range(10):
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
            if result.returncode or ending in result.stderr:
                break
        require(not result.returncode and ending in result.stderr, f"{program} failed: {result.stderr[-300:]}")
        return result.stdout + result.stderr

    def quantized(self, source: Path, kind: str) -> Path:
        """Quantised types store a row in blocks of 32 numbers. A matrix whose rows do not divide so is kept in F16."""
        out = source.with_stem(f"{source.stem.rpartition('-')[0]}-{kind}")
        if not out.exists():
            uneven = [t.name for t in gguf.GGUFReader(source).tensors if len(t.shape) > 1 and t.shape[0] % 32]
            flags = [word for name in uneven for word in ("--tensor-type", f"{name}=f16")]
            self.run("llama-quantize", *flags, source, out, kind)
        return out

    def decode(
        self, model: Path, threads: int, drafting: tuple[object, ...], text: str, ids: list[int], cfg: SampleConfig
    ) -> Lap:
        """By the program's own clock, which leaves loading out. `drafting` is a --spec-type and its flags."""
        prompt = model.with_name("prompt.txt")
        prompt.write_bytes(text.encode())
        flags = [
            "-m", model, "-t", threads, "-c", 1024, "--binary-file", prompt, "--no-escape", "-n", cfg.max_new_tokens,
            "--temp", cfg.temperature, "--top-k", cfg.top_k, "--top-p", cfg.top_p, "--min-p", 0, "--seed", cfg.seed,
        ]  # fmt: skip
        if drafting:
            log = self.run("llama-speculative-simple", *flags, "--spec-type", *drafting, ending="decoded")
            (read, prefill), (new, decoding) = re.findall(r"(?:en|de)coded +(\d+) tokens in +(\S+) seconds", log)
            lap = Lap(int(new), float(prefill), float(decoding))
        else:
            log = self.run("llama-completion", *flags, "-no-cnv", ending="total time")
            (prefill, read), (decoding, steps) = re.findall(r"eval time = +(\S+) ms / +(\d+)", log)
            (sampling,) = re.findall(r"sampling time = +(\S+) ms", log)
            lap = Lap(int(steps) + 1, float(prefill) / 1e3, (float(decoding) + float(sampling)) / 1e3)
        require(int(read) == len(ids), f"llama.cpp read {read} tokens where we read {len(ids)}")
        return lap

    def batched_rates(
        self, model: object, threads: int, context: int, prompt_tokens: int, new_tokens: int, requests: int
    ) -> tuple[float, float]:
        """llama-batched-bench's tokens a second, in reading and in decoding."""
        flags = ["-m", model, "-t", threads, "-c", context, "--output-format", "jsonl"]
        log = self.run("llama-batched-bench", *flags, "-npp", prompt_tokens, "-ntg", new_tokens, "-npl", requests)
        result = json.loads(next(line for line in log.splitlines() if '"speed_tg"' in line))
        return float(result["speed_pp"]), float(result["speed_tg"])

    def perplexity(self, model: Path, file: Path, window: int, windows: int) -> float:
        log = self.run("llama-perplexity", "-m", model, "-f", file, "-c", window, "--chunks", windows, ending="PPL =")
        return float(re.findall(r"PPL = (\S+)", log)[0])
