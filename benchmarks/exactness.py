"""check.py's statistical test, for plain decoding and for every rule, side by side in one chart.

python -m benchmarks.exactness --prompt "在深夜，" --picture docs/exactness.png
"""

from dataclasses import asdict, dataclass, replace

from support.cli import Flags, run_script

from config import LoadConfig, SampleConfig, Settings, option, require
from dataio.prompts import tokenise_prompt
from generate import RULES, Generator
from workshop.checking.picture import draw, require_drawable
from workshop.checking.sampling import draw_samples, telling_prompt


@dataclass(frozen=True)
class AuditConfig(Settings):
    """The experiment."""

    prompt: str | None = option(None, "text to continue (default: as for check.py)", text=True)
    max_new_tokens: int = option(3, "tokens in a completion", min=2, max=8)
    samples: int = option(10_000, "completions for each way of decoding", min=100)
    draft: str | None = option(None, "as for generate.py")
    picture: str = option("exactness.png", "where to draw the chart")


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, AuditConfig, LoadConfig, SampleConfig, argv=argv)
    cfg = flags.build(AuditConfig)
    load = flags.build(LoadConfig)
    sampling = replace(flags.build(SampleConfig), max_new_tokens=cfg.max_new_tokens)
    require(not sampling.stop, "--stop is not supported here; tests/decoding/test_exact.py covers it")
    picture = require_drawable(cfg.picture)
    generator = Generator.load(**asdict(load) | {"ckpt": load.ckpt or "bundled"})
    prompt = tokenise_prompt(generator.checkpoint["prompt"] if cfg.prompt is None else cfg.prompt, generator.tokenizer)
    drafting = {"draft": cfg.draft, "draft_length": cfg.max_new_tokens - 1}
    if cfg.prompt is None:
        prompt = telling_prompt(generator, prompt, sampling, drafting)

    panels = {}
    print("| decoding | chi-squared p-value | verdict |\n| --- | --- | --- |")
    for name in ("plain", *RULES):
        speculation = drafting | {"verify": name}
        panels[name] = draw_samples(generator, prompt, sampling, {} if name == "plain" else speculation, cfg.samples)
        verdict = panels[name].verdict()
        why = f"; {verdict.cause}" if verdict.cause else ""
        print(f"| {name} | {panels[name].p_value:.2g} | {verdict.status}: {verdict.figure}{why} |", flush=True)
    draw(panels, picture)


if __name__ == "__main__":
    run_script(main)
