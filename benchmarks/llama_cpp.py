"""llama.cpp's own programs, on the same weights as ours. docs/measurements.md says how to build them."""

import atexit
import json
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from support.cli import Flags

import torch

from config import LoadConfig, Settings, option, require
from dataio.bpe import Tokenizer
from dataio.saving import replacing
from generate import Generator
from support.console import need
from workshop.exporting.command import export
from workshop.models.llama import Llama
from workshop.models.loading import default_model, open_model


@dataclass(frozen=True)
class PeerConfig(Settings):
    """Comparing with llama.cpp."""

    llama_cpp: str | None = option(None, "the folder that holds its programs")
    llama_type: str | None = option(None, "of its weights (default: Q4_K_M)", choices=("Q4_K_M", "Q8_0", "F16"))
    work_dir: str | None = option(None, "keep its models here, and reuse them by name (default: a temporary folder)")


class LlamaCpp:
    def __init__(self, programs: Path, folder: Path, ckpt: str, weight_type: str) -> None:
        self.programs = programs
        self.folder = folder
        self.name = f"llama.cpp {weight_type}"
        self.model = self.converted(ckpt, weight_type)

    def run(self, program: str, *arguments: object, ending: str = "") -> str:
        """Its output. A short run may exit before its logging thread has written `ending`, and is then repeated."""
        command = [str(self.programs / program), *map(str, arguments)]
        for _ in range(10):
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
            if result.returncode or ending in result.stderr:
                break
        require(not result.returncode and ending in result.stderr, f"{program} failed: {result.stderr[-300:]}")
        return result.stdout + result.stderr

    @contextmanager
    def server(self, *arguments: object) -> Iterator[int]:
        """The port of a llama-server on this machine."""
        flags = ["-m", self.model, "-t", torch.get_num_threads(), "-c", 4096, "-np", 1, "--jinja", *arguments]
        command = [str(self.programs / "llama-server"), "--host", "127.0.0.1", "--port", "0", *map(str, flags)]
        log = self.folder / "server.log"
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
            try:
                while not (found := re.search(r"listening on http://[\d.]+:(\d+)\s", log.read_text(errors="replace"))):
                    require(process.poll() is None, f"llama-server failed: {log.read_text(errors='replace')[-300:]}")
                    time.sleep(0.1)
                log.unlink()  # for the next server
                yield int(found[1])
            finally:
                process.terminate()

    def converted(self, ckpt: str, weight_type: str) -> Path:
        """Quantised types store a row in blocks of 32 numbers. A matrix whose rows do not divide so is kept in F16."""
        source = self.folder / f"{Path(ckpt).name}.gguf"
        out = source.with_suffix(f".{weight_type}.gguf")
        if not source.exists():
            write_unrounded(ckpt, source)
        if not out.exists():
            tensors = need("gguf", "gguf", "--llama-cpp").GGUFReader(source).tensors
            uneven = [tensor.name for tensor in tensors if len(tensor.shape) > 1 and tensor.shape[0] % 32]
            flags = [word for name in uneven for word in ("--tensor-type", f"{name}=f16")]
            with replacing(out) as partial:
                self.run("llama-quantize", *flags, source, partial, weight_type)
        return out

    def batched_rates(self, requests: int, prompt_tokens: int, new_tokens: int, context: int) -> tuple[float, float]:
        """llama-batched-bench's tokens a second, in reading and in decoding."""
        flags = ["-m", self.model, "-t", torch.get_num_threads(), "-c", context, "--output-format", "jsonl"]
        log = self.run("llama-batched-bench", *flags, "-npp", prompt_tokens, "-ntg", new_tokens, "-npl", requests)
        result = json.loads(re.findall(r'.*"speed_tg".*', log)[0])
        return result["speed_pp"], result["speed_tg"]


def load_both(flags: Flags) -> tuple[Generator, LlamaCpp | None]:
    """The model of --ckpt on our side, and on llama.cpp's if that was asked for."""
    cfg = flags.build(PeerConfig)
    require(cfg.llama_cpp or cfg == PeerConfig(), "--llama-type and --work-dir are for llama.cpp; add --llama-cpp")
    load = {"ckpt": default_model()} | flags.given(LoadConfig)
    if not cfg.llama_cpp:
        return Generator.load(**load), None
    programs = Path(cfg.llama_cpp).resolve()
    require(shutil.which("llama-quantize", path=programs), f"{programs} has no llama-quantize; name its build/bin")
    folder = Path(cfg.work_dir or mkdtemp())
    folder.mkdir(parents=True, exist_ok=True)
    if not cfg.work_dir:
        atexit.register(shutil.rmtree, folder)
    peer = LlamaCpp(programs, folder, load["ckpt"], cfg.llama_type or "Q4_K_M")
    return Generator.load(**load), peer


def write_unrounded(ckpt: str, out: Path) -> None:
    model, tokenizer, _ = open_model(ckpt, resident=False)
    if isinstance(model, Llama):
        with replacing(out) as partial:
            write_llama(model, tokenizer, partial)
    else:
        export(ckpt, "gguf", out)


def write_llama(model: Llama, tokenizer: Tokenizer, out: Path) -> None:
    """As a GGUF file in F16."""
    gguf = need("gguf", "gguf", "--llama-cpp")
    cfg = model.cfg
    smollm3 = bool(cfg.unrotated)  # which llama.cpp takes to have no RoPE in each fourth layer
    granite = cfg.attention_multiplier is not None
    known_rope = cfg.rope["rope_type"] == "default" and cfg.unrotated in ((), tuple(range(3, cfg.n_layers, 4)))
    supported = known_rope and tokenizer.byte_level and not cfg.biased and not cfg.qk_norm
    require(supported, "--llama-cpp can convert only our own models, and those built like SmolLM or Granite")
    tokens = range(cfg.vocab_size)
    kinds = {i: gguf.TokenType["CONTROL" if added.special else "USER_DEFINED"] for i, added in tokenizer.added.items()}
    settings = {
        "context_length": cfg.max_seq_len,
        "embedding_length": cfg.dim,
        "block_count": cfg.n_layers,
        "feed_forward_length": cfg.mlp_dim,
        "head_count": cfg.n_heads,
        "head_count_kv": cfg.n_kv_heads,
        "key_length": cfg.head_dim,
        "value_length": cfg.head_dim,
        "layer_norm_rms_eps": cfg.norm_eps,
        "rope_dimension_count": cfg.head_dim,
        "rope_freq_base": cfg.rope["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smaug-bpe" if smollm3 else "dbrx" if granite else "smollm",
        "token_list": [tokenizer.inner.id_to_token(i) or f"[PAD{i}]" for i in tokens],
        "token_types": [kinds.get(i, gguf.TokenType.NORMAL) for i in tokens],
        "token_merges": [" ".join(pair) for pair in json.loads(tokenizer.to_json())["model"]["merges"]],
        "add_bos_token": False,
        "eos_token_id": tokenizer.eos_id,
        "chat_template": tokenizer.chat_template,
    }
    if granite:
        settings["embedding_scale"] = cfg.embedding_multiplier
        settings["attention_scale"] = cfg.attention_multiplier
        settings["residual_scale"] = cfg.residual_multiplier
        settings["logit_scale"] = cfg.logits_scaling
    writer = gguf.GGUFWriter(out, "smollm3" if smollm3 else "granite" if granite else "llama")
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    rename = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, cfg.n_layers).get_name
    for name in cfg.shapes():
        weight = model.weights[name]
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent numbers, where these checkpoints pair one from each half.
            weight = weight.unflatten(0, (-1, 2, cfg.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.ndim > 1 else weight.float()
        writer.add_tensor(rename(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
