"""Every setting in the project: first those of model.py, generate.py and train.py, then the other scripts'.

`option` gives a field its default, its help text and its limits, which are checked when the dataclass is
built. Each field is also a command-line flag (`max_seq_len` is `--max-seq-len`). Try:

    python train.py --help
    python generate.py --help
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from support.settings import Settings, flag, option, require
from support.settings import UserError as UserError

# ---- model.py ------------------------------------------------------------------------------------


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The model's shape. DeepSeek-V3's own values are in brackets."""

    vocab_size: int = option(4096, "tokens in the vocabulary [129,280]", min=2, max=10**8)
    max_seq_len: int = option(256, "context length, and the training window", min=4)
    dim: int = option(128, "width of the residual stream [7,168]", min=1)
    n_layers: int = option(3, "layers in the trunk [61]", min=1)
    n_mtp: int = option(1, "multi-token prediction modules [1]", min=0)
    tie_embeddings: bool = option(True, "use the embedding as the output head; the tiny preset does not [no]")
    norm_eps: float = option(1e-6, "epsilon of the RMS norms", above=0)
    # Multi-head latent attention
    n_heads: int = option(2, "attention heads [128]", min=1)
    q_rank: int = option(64, "size of the compressed query; 0 leaves it uncompressed [1,536]", min=0)
    kv_rank: int = option(64, "size of the cached latent [512]", min=1)
    nope_dim: int = option(32, "per head, the part of a key that has no position [128]", min=1)
    rope_dim: int = option(16, "the rotary part of a key, which all heads share [64]", min=2)
    v_dim: int = option(48, "per head, the size of a value [128]", min=1)
    rope_theta: float = option(10000.0, "base of the rotary frequencies", above=0)
    # Mixture of experts
    n_dense_layers: int = option(1, "leading layers with one plain MLP [3]", min=0)
    dense_dim: int = option(384, "hidden size of that MLP [18,432]", min=1)
    n_experts: int = option(4, "routed experts in each other layer [256]", min=1)
    n_active: int = option(2, "routed experts that one token uses [8]", min=1)
    n_shared: int = option(1, "experts that every token uses [1]", min=1)
    expert_dim: int = option(96, "hidden size of an expert [2,048]", min=1)
    n_groups: int = option(1, "groups that the experts form [8]", min=1)
    n_active_groups: int = option(1, "groups that one token may draw on [4]", min=1)
    route_scale: float = option(1.5, "what a token's expert weights add up to [2.5]", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        group, spare = divmod(self.n_experts, self.n_groups)
        require(self.rope_dim % 2 == 0, "--rope-dim must be even: RoPE turns pairs of numbers")
        require(self.n_dense_layers <= self.n_layers, "--n-dense-layers must be at most --n-layers")
        require(not spare, "--n-groups must divide --n-experts")
        require(self.n_groups == 1 or group >= 2, "--n-groups must leave two experts or more in a group")
        require(self.n_active_groups <= self.n_groups, "--n-active-groups must be at most --n-groups")
        reach = group * self.n_active_groups
        require(self.n_active <= reach, f"--n-active must be at most {reach}, the experts in reach")

    @property
    def active_weights_per_layer(self) -> int:
        """About how many weights one token meets in a layer, for estimating what a step costs."""
        queries = (self.q_rank or self.dim) * self.n_heads * (self.nope_dim + self.rope_dim) + self.dim * self.q_rank
        rest = (
            self.kv_rank * (self.dim + self.n_heads * (self.nope_dim + self.v_dim))
            + self.dim * self.n_heads * self.v_dim
        )
        return queries + rest + 3 * self.dim * self.expert_dim * (self.n_active + self.n_shared)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        return cls(**values)


# ---- generate.py ---------------------------------------------------------------------------------


CHAT_TOKENS = 4096


@dataclass(frozen=True)
class SampleConfig(Settings):
    """The distribution to sample from, and when to stop.

    A Hugging Face model's generation_config.json comes before these defaults.
    """

    max_new_tokens: int = option(160, f"most tokens to generate; a chat answer's default is {CHAT_TOKENS}", min=0)
    temperature: float = option(0.8, "divides the logits; 0 is greedy", min=0)
    top_k: int = option(
        50, "keep the k likeliest; 0 keeps all, and is the default once a temperature or top-p is set", min=0
    )
    top_p: float = option(0.95, "keep the fewest tokens that hold this much probability", above=0, max=1)
    min_p: float = option(0.0, "drop tokens below this share of the likeliest one", min=0, max=1)
    seed: int = option(0, "the same command and seed give the same text", min=0, max=2**64 - 1)
    repetition_penalty: float = option(1.0, "scales down logits of prompt and output tokens", min=0.01, max=100)
    frequency_penalty: float = option(0.0, "taken off a logit each time its token is generated", min=-2, max=100)
    presence_penalty: float = option(0.0, "taken off a logit once its token is generated", min=-2, max=100)
    min_tokens: int = option(0, "no end token or stop string before this many tokens", min=0)
    stop: tuple[str, ...] = option((), "end before this text; repeatable", text=True)
    ignore_eos: bool = option(False, "go on past the end token")
    think_budget: int | None = option(None, "tokens allowed in a thinking block before it is closed", min=0)
    think_start: str = option("<think>", "the text that opens a thinking block", text=True)
    think_end: str = option("</think>", "the text that closes it", text=True)
    answer_start: tuple[str, ...] = option((), "what may follow the close; repeatable", text=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_tokens"):
            require(getattr(self, name) is not None, f"{flag(name)} is None but must be a number")
        require(self.min_tokens <= self.max_new_tokens, "--min-tokens must be at most --max-new-tokens")
        for name in ("stop", "answer_start"):
            require(all(getattr(self, name)), f"{flag(name)} must not be empty")
        for name in ("think_start", "think_end"):
            require(getattr(self, name), f"{flag(name)} must not be empty")
            unused = getattr(self, name) != getattr(SampleConfig, name) and not self.watches_thinking
            require(not unused, f"{flag(name)} does nothing without --think-budget or --answer-start")

    @property
    def watches_thinking(self) -> bool:
        return self.think_budget is not None or bool(self.answer_start)


@dataclass(frozen=True)
class GrammarConfig(Settings):
    """What the answer must be, after any thinking block."""

    json_schema: str | dict[str, Any] | None = option(  # in Python, the schema itself too
        None, "a file with a JSON schema that the answer satisfies"
    )
    regex: str | None = option(None, "a regular expression that the whole answer matches", text=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.json_schema is None or self.regex is None, "give --json-schema or --regex, not both")
        require(self.json_schema != "", "--json-schema must not be empty")


MAX_DRAFTS = 64


@dataclass(frozen=True)
class SpecConfig(Settings):
    """Speculation; any of these turns it on."""

    spec: bool = option(False, "draft several tokens, and verify them in one pass")
    draft: str | Callable[..., Any] | None = option(  # in Python, a drafter's class too
        None, "mtp, ngram, dflash, a drafter's file, any smaller model or your own .py file (default: mtp, else ngram)"
    )
    draft_length: str | int | None = option(None, "drafts in a round, or auto (default: auto)")
    verify: str | Callable[..., Any] | None = option(  # in Python, a rule's function too
        None,
        "rejection (the default) judges drafts one by one, and block all together; match gives plain decoding's "
        "very text; topp keeps any likely draft, and is lossy; or your own .py file",
    )
    prediction: str | None = option(None, "text that the answer may largely repeat, for ngram to draft", text=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        allowed = ("auto", *map(str, range(1, MAX_DRAFTS + 1)))
        message = f"--draft-length is {self.draft_length!r} but must be auto, or from 1 to {MAX_DRAFTS}"
        require(self.draft_length is None or str(self.draft_length) in allowed, message)
        require(self.draft != "", "--draft must not be empty")
        require(self.verify != "", "--verify must not be empty")
        if self.prediction is not None:
            require(isinstance(self.prediction, str), "--prediction must be text")
            require(self.draft in (None, "ngram"), "--prediction is drafted by ngram; leave out --draft")
            object.__setattr__(self, "draft", "ngram")
        object.__setattr__(self, "spec", bool(self.spec or self.draft or self.draft_length or self.verify))


@dataclass(frozen=True)
class PromptConfig(Settings):
    """The prompt and the output."""

    prompt: str | list[str] | None = option(
        None, "text to continue; repeatable (default: the checkpoint's example)", text=True, repeatable=True
    )
    prompt_file: str | None = option(None, "a file to use as the prompt, or after --prompt; - is standard input")
    chat: bool = option(False, "send the prompt as a user's message; on a terminal with no prompt, open a chat")
    num_samples: int = option(1, "completions to generate", min=1)
    json: bool = option(False, "print one JSON line for each sample, in place of the text")
    trace: bool = option(False, "speculate, and show each round's drafts and verdicts")
    compare: bool = option(False, "decode plainly and speculatively, and compare the text and the speed")
    system: str | None = option(None, "the system message; implies --chat", text=True)
    template_option: tuple[str, ...] = option(
        (), "such as enable_thinking=false; repeatable; implies --chat", text=True
    )
    logprobs: bool = option(False, "add each token's log-probability to --json")
    parallel: int = option(1, "prompts and samples to decode at once; the output keeps its order", min=1, max=256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.prompt, list) and len(self.prompt) == 1:
            object.__setattr__(self, "prompt", self.prompt[0])
        object.__setattr__(self, "chat", bool(self.chat or self.system is not None or self.template_option))
        require(self.json or not self.logprobs, "--logprobs adds a key to the JSON output; add --json")
        alone = self.compare or self.trace
        require(self.parallel == 1 or not alone, "--compare and --trace show one request alone; leave out --parallel")
        require(not (self.compare and self.trace), "give --compare or --trace, not both")


@dataclass(frozen=True)
class LoadConfig(Settings):
    """Which model to run, and on what."""

    ckpt: str | None = option(
        None, "checkpoint, folder, Hugging Face id or `bundled` (default: checkpoints/best.pt, else bundled)"
    )
    tokenizer: str | None = option(None, "a tokenizer.json with the same tokens (default: the model's own)")
    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto takes a GPU, unless the model is small")
    engine: str | None = option(
        None,
        "default: torch on a GPU or for a brief job; else fused, once its kernels are cached or for a long job",
        choices=("torch", "fused", "compiled"),
    )
    attn: str | None = option(None, "run model.py by this path (default: absorb)", choices=("naive", "absorb"))
    quantize: str | None = option(None, "round the weights: faster, but it changes the output", choices=("int8",))
    draft_as_stored: bool = option(False, "do not round a Llama-family draft model to int8, as the fused engine would")


# ---- train.py ------------------------------------------------------------------------------------


@dataclass(frozen=True)
class TrainConfig(Settings):
    """How long and how to train."""

    steps: int | None = option(None, "length of the run in optimiser steps", min=1)
    minutes: float | None = option(None, "length of the run by the clock, in place of --steps", above=0)
    batch_size: int = option(6, "windows in one forward pass, on each process", min=1)
    grad_accum: int = option(1, "forward passes in one optimiser step", min=1)
    lr: float = option(0.02, "peak learning rate of Muon, for the matrices", above=0)
    adam_lr: float = option(0.01, "peak learning rate of AdamW, for the rest", above=0)
    weight_decay: float = option(0.1, "weight decay of the matrices and the embedding", min=0)
    warmup: float = option(0.02, "share of the run in which the learning rate rises", min=0, max=1)
    decay: float = option(0.7, "share of the run in which it falls to zero", min=0, max=1)
    grad_clip: float = option(1.0, "largest gradient norm", above=0)
    mtp_weight: float = option(0.3, "weight of the MTP loss", min=0)
    balance_weight: float = option(1e-4, "weight of the per-sequence expert balance loss", min=0)
    bias_rate: float = option(1e-3, "how far a router bias moves in a step", min=0)
    evals: int = option(3, "evaluations in a run; each also saves", min=1)
    seed: int = option(0, "seeds the weights and the order of the batches", min=0, max=2**63 - 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.steps and self.minutes), "give --steps or --minutes, not both")


QUESTION_TEMPLATE = "Jinja that makes a record's question from its fields, such as '{{ question }} {{ choices }}'"
ANSWER_TEMPLATE = "Jinja that makes its answer, such as '{{ choices[answer] }}'"


@dataclass(frozen=True)
class DataConfig(Settings):
    """The text and the conversations to train on."""

    data: tuple[str, ...] = option(
        (), "files, folders or globs (default: synthetic stories; to distil, the model's own text)", nargs="+"
    )
    valid: tuple[str, ...] = option((), "validation text (default: the last 10% of --data)", nargs="+")
    text_field: str = option("text", "the field or column that holds a record's text")
    encoding: str | None = option(None, "such as gbk (default: UTF-8, or UTF-16 with a BOM)")
    raw: bool = option(False, "read .json, .csv and .tsv files as plain text, syntax and all")
    question_template: str | None = option(None, QUESTION_TEMPLATE, text=True)
    answer_template: str | None = option(None, ANSWER_TEMPLATE, text=True)
    no_chat: bool = option(False, "train a question and its answer as one plain text, with the loss on the answer")


@dataclass(frozen=True)
class RunConfig(Settings):
    """Where a training run starts, works and saves."""

    out: str = option("checkpoints", "folder for the checkpoints and the log")
    resume: bool = option(False, "continue the run in --out, with the settings it began with")
    stop_at: int | None = option(None, "save and pause after this step, as Ctrl-C does", min=1)
    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto tries CUDA, MPS, then the CPU")
    compile: bool = option(False, "train under torch.compile, which needs a C++ compiler")


@dataclass(frozen=True)
class StartConfig(Settings):
    """What a new model starts from."""

    preset: str = option("tiny", "the shape and the schedule", choices=("tiny", "mini", "base"))
    init: str | None = option(None, "fine-tune this checkpoint; `bundled` is the bundled model")
    tokenizer: str | None = option(None, "reuse the tokenizer of this checkpoint or tokenizer.json")


# fmt: off
PRESETS: dict[str, tuple[ModelConfig, TrainConfig]] = {
    "tiny": (  # minutes on a CPU; deep and narrow, so that the MTP head's one layer is a small share of a step
        ModelConfig(dim=96, n_layers=8, n_heads=1, q_rank=48, kv_rank=48, dense_dim=192, expert_dim=32,
                    tie_embeddings=False),
        TrainConfig(steps=700),
    ),
    "mini": (  # the bundled model: hours on a CPU
        ModelConfig(vocab_size=6144, max_seq_len=512, dim=192, n_layers=8, n_heads=3, q_rank=96,
                    n_experts=8, expert_dim=128),
        TrainConfig(steps=5000, batch_size=4, grad_accum=2, lr=0.012, adam_lr=0.006, evals=10),
    ),
    "base": (  # for a GPU
        ModelConfig(vocab_size=16384, max_seq_len=1024, dim=512, n_layers=12, n_heads=8, q_rank=256,
                    kv_rank=128, nope_dim=64, rope_dim=32, v_dim=96, dense_dim=1536, n_experts=16,
                    expert_dim=384),
        TrainConfig(steps=10000, batch_size=16, grad_accum=4, lr=0.004, adam_lr=0.002, evals=20),
    ),
}
# fmt: on
FINE_TUNING = TrainConfig(steps=120, batch_size=4, lr=0.002, adam_lr=0.001, warmup=0.05)  # with --init


# ---- The workshop's scripts ----------------------------------------------------------------------


@dataclass(frozen=True)
class ServeConfig(Settings):
    """Where to listen, and how much to take on."""

    host: str = option("127.0.0.1", "the address to listen on; any but this machine's own needs an API key")
    port: int = option(8000, "0 takes any free one", min=0, max=65535)
    parallel: int = option(16, "completions to decode at once; others wait in a queue", min=1, max=256)
    api_key: str | None = option(None, "clients must send this (default: $FLASHMINI_API_KEY, else none)", text=True)
    cache_memory: float | None = option(
        None, "GB for all caches (default: a third of the machine's memory, or half of what is free on a GPU)", above=0
    )
    template_option: tuple[str, ...] = option((), "NAME=VALUE for the chat template; repeatable", text=True)


@dataclass(frozen=True)
class CheckConfig(Settings):
    """How hard to check, and what to print."""

    seconds: float | None = option(None, "the budget, after loading (default: 40, or 300 for a large model)", above=0)
    samples: int = option(5000, "most completions in the statistical test", min=1)
    max_new_tokens: int = option(3, "tokens in each of them", min=2, max=8)
    prompt: str | None = option(None, "text that they continue (default: one is found that tests much)", text=True)
    picture: str | None = option(None, "draw their frequencies, and plain decoding's, in this PNG file")
    json: bool = option(False, "print one JSON line for each check, in place of the table")
    only: tuple[str, ...] = option((), "run just these rows of the table, such as drafter or rule", nargs="+")


DISTILLING = TrainConfig(steps=200, batch_size=4, lr=0.005, adam_lr=0.003, weight_decay=0.0)
GRAFTING = TrainConfig(steps=1000, batch_size=2, lr=0.02, adam_lr=0.003)
BLOCK_DISTILLING = TrainConfig(steps=1000, batch_size=1, lr=0.01, adam_lr=0.01, weight_decay=0.0, evals=4)


@dataclass(frozen=True)
class DistillConfig(RunConfig):
    """The model to draft for, and where to work."""

    out: str = option("checkpoints/distilled", "folder to work in; for a block drafter, checkpoints/DRAFTER")
    ckpt: str | None = option(None, "the model (default: checkpoints/best.pt, else the bundled one)")
    init: str | None = option(None, "train this drafter's file further, in the shape that it has")
    unroll: int = option(3, "mtp: drafts in a row to train for", min=1, max=8)
    draft_vocab: int = option(4096, "mtp, on a Llama-family model: the commonest tokens, which it drafts from", min=2)
    own_tokens: int = option(200_000, "tokens that the model writes, if there is no --data", min=1)
    prompts: str | None = option(None, "a file of prompts, as for evaluate.py, for it to answer as it writes")
    template_option: tuple[str, ...] = option((), "NAME=VALUE for the chat template; repeatable", text=True)
    own_temperature: float = option(SampleConfig.temperature, "of its writing; use the one you will decode at", min=0)


@dataclass(frozen=True)
class DrafterConfig(Settings):
    """What to train: an MTP head, or a drafter of whole blocks."""

    drafter: str = option("mtp", "the kind of drafter", choices=("mtp", "dflash", "lora-inject", "dflash-published"))
    block_size: int = option(8, "slots in a block: the newest token and the drafts", min=2, max=16)
    max_seq_len: int = option(512, "the training window, if the model's context holds it", min=4)
    anchors: int = option(128, "blocks to train on in each window", min=1)
    draft_layers: int = option(2, "dflash, dflash-published: its layers", min=1, max=16)
    token_bias: bool = option(True, "dflash: let each draft see the one before it, as DSpark does")
    lora_rank: int = option(32, "lora-inject: the rank of the adapters", min=1, max=1024)


@dataclass(frozen=True)
class ExportConfig(Settings):
    """What to export, and how."""

    ckpt: str | None = option(None, "the model (default: checkpoints/best.pt, else the bundled one)")
    format: str = option(
        "hf", "a Hugging Face folder, a file for llama.cpp, or --draft merged", choices=("hf", "gguf", "merged")
    )
    out: str | None = option(None, "must not exist yet (default: exported/hf, drafter, model.gguf or merged.pt)")
    draft: str | None = option(None, "export this drafter: dflash-published as hf, or lora-inject as merged")


@dataclass(frozen=True)
class EvalConfig(Settings):
    """What to measure."""

    ckpt: tuple[str, ...] = option((), "models (default: checkpoints/best.pt, else the bundled one)", nargs="+")
    draft: tuple[str, ...] = option((), "drafters, as for generate.py (default: mtp, else ngram)", nargs="+")
    benchmarks: tuple[str, ...] = option(
        (), "stories (the default), gsm8k, humaneval, mtbench, or .jsonl and .txt files of prompts", nargs="+"
    )
    num_samples: int | None = option(None, "use the first N prompts of each benchmark (default: all)", min=1)
    quick: bool = option(False, "the same as --num-samples 20")
    block_size: int | list[int] | None = option(
        None, "drafts + 1; one or several (default: a block drafter's own, else 5)", nargs="+", repeatable=True
    )
    chat: bool | None = option(None, "use the model's chat template (default: if it has one)")
    data_dir: str = option("data", "where benchmark files are looked for, and downloaded to")
    out: str = option("results", "folder for the results")
    baselines: bool = option(False, "also run each block drafter untrained, and with no injection")
    temperature: tuple[float, ...] = option((), "one or several (default: as for generate.py)", nargs="+")
    spread: bool = option(False, "take the prompts from each category in turn, and not in the file's order")
    template_option: tuple[str, ...] = option((), "NAME=VALUE for the chat template; repeatable", text=True)
    draft_length: tuple[str, ...] = option((), "drafts in a round, or auto; one or several", nargs="+")
    verify: tuple[str, ...] = option((), "rules, as for generate.py (default: rejection)", nargs="+")
    parallel: int = option(1, "requests to decode at once; above 1, no speed is measured", min=1, max=256)
    question_template: str | None = option(None, QUESTION_TEMPLATE, text=True)
    answer_template: str | None = option(None, ANSWER_TEMPLATE, text=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.block_size and self.draft_length), "give --block-size or --draft-length, not both")
        for length in self.draft_length:
            SpecConfig(draft_length=length)
        require(not (self.quick and self.num_samples), "give --quick or --num-samples, not both")
        for size in self.block_sizes:
            fits = isinstance(size, int) and 2 <= size <= MAX_DRAFTS + 1
            require(fits, f"--block-size is {size!r} but must be from 2 to {MAX_DRAFTS + 1}")

    @property
    def block_sizes(self) -> list[int]:
        sizes = self.block_size if isinstance(self.block_size, list | tuple) else [self.block_size]
        return [size for size in dict.fromkeys(sizes) if size is not None]

    @property
    def draft_lengths(self) -> list[str | int]:
        """Those that either flag asks for, if any."""
        return list(dict.fromkeys(self.draft_length)) or [size - 1 for size in self.block_sizes]

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys(self.verify or ["rejection"]))
