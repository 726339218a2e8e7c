"""What a forward step costs at 1 to 16 tokens, beside the machine's limits and the cost model.

python -m benchmarks.steps --engine fused
python -m benchmarks.steps --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch

import cli
from benchmarks.timing import arithmetic_rate, memory_bandwidth, seconds
from config import LoadConfig, SampleConfig
from decoding.history import History
from decoding.interfaces import as_batch, on_host, step
from decoding.pace import step_cost
from decoding.probabilities import probabilities
from generate import Generator

CONTEXT = 96


@torch.inference_mode()
def main() -> None:
    load = cli.Flags(__doc__, LoadConfig).build(LoadConfig)
    generator = Generator.load(**asdict(load) | {"ckpt": load.ckpt or "bundled"})
    model, cfg = generator.model, generator.model.cfg
    # Real text, so that tokens go to different experts as they do in use.
    tokens = generator.tokenizer.encode("Once upon a time, a little girl found a red ball in the park. " * 40)
    cache, history = model.new_cache(512), History(tokens, 512, SampleConfig(), generator.tokenizer, model)
    hidden, _ = step(model, tokens[:CONTEXT], cache, 0)

    def trunk(count: int) -> None:
        cache.length = CONTEXT
        for row in step(model, tokens[CONTEXT : CONTEXT + count], cache, count)[1]:
            probabilities(row, history)

    def draft() -> None:
        mtp_cache.length = CONTEXT - 1
        logits = model.mtp_forward(hidden[:, -1:], as_batch(tokens[:1], cache), mtp_cache, 0, 1)[1]
        probabilities(on_host(logits)[0], history)

    def read_prompt() -> None:
        cache.length = 0
        step(model, (tokens * 2)[:512], cache, 1)

    jobs: dict[str, tuple[Callable[[], None], float]] = {
        f"{count} tokens": (partial(trunk, count), step_cost(model, count)) for count in (1, 2, 3, 4, 5, 6, 8, 16)
    }
    if cfg.n_mtp:
        mtp_cache = model.new_cache(512, mtp=True)
        model.mtp_forward(hidden, as_batch(tokens[1 : CONTEXT + 1], cache), mtp_cache, 0, 0)
        jobs["MTP draft"] = draft, step_cost(model, 1, mtp=True)
    repeats = max(3, min(200, int(0.4 / seconds(partial(trunk, 1)))))
    laps = [[seconds(job) for job, _ in jobs.values()] for _ in range(repeats)]
    times = [statistics.median(column) for column in zip(*laps, strict=True)]

    print(f"{generator.engine} engine, on {CONTEXT} cached tokens, with sampling\n")
    print("| step | ms | over 1 token | cost model, over 1 token |\n" + "| --- " * 4 + "|")
    for (name, (_, cost)), time in zip(jobs.items(), times, strict=True):
        print(f"| {name} | {time * 1e3:.3f} | {time / times[0]:.2f} | {cost / step_cost(model, 1):.2f} |")
    layer_weights, prompt_time = cfg.n_layers * cfg.active_weights_per_layer, seconds(read_prompt)
    weight_bytes = (layer_weights + cfg.vocab_size * cfg.dim) * max(
        generator.checkpoint["model"].values(), key=torch.numel
    ).itemsize
    bandwidth, arithmetic = memory_bandwidth(), arithmetic_rate()
    print(
        f"\nmemory gives {bandwidth / 1e9:.1f} GB/s; "
        f"one token reads weights at {weight_bytes / times[0] / bandwidth:.0%} of that"
    )
    share = 2 * 512 * layer_weights / prompt_time / arithmetic
    print(
        f"torch multiplies at {arithmetic / 1e9:.0f} GFLOP/s; "
        f"a 512-token prompt is read at {512 / prompt_time:.0f} tokens/s, {share:.0%} of that"
    )


if __name__ == "__main__":
    cli.run(main)
