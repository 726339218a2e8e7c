"""Start serve.py and hold many clients on it, with hang-ups and bad requests among them. It needs the openai package.

    python -m benchmarks.soak --clients 64 --minutes 5

Each answer is compared with its solo run. The server's memory is read from /proc, so this runs only on Linux.
"""

import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.cli import Flags, run_script

import openai

from config import Settings, option, require
from generate import Generator
from workshop.evaluation.prompt_sets import STORIES

SERVE = Path(__file__).resolve().parent.parent / "serve.py"
DRAFT_LENGTH = 2
Case = tuple[dict[str, Any], str]  # a request, and the text of its solo run


@dataclass(frozen=True)
class SoakConfig(Settings):
    """The load."""

    ckpt: str = option("bundled", "as for generate.py")
    draft: str = option("mtp", "as for generate.py")
    clients: int = option(64, "at once", min=1)
    minutes: float = option(5.0, "how long to hold them", above=0)
    cases: int = option(200, "different requests", min=1)


def solo_runs(cfg: SoakConfig) -> list[Case]:
    generator = Generator.load(cfg.ckpt, engine="fused")
    rng = random.Random(0)
    cases = []
    for seed in range(cfg.cases):
        prompt = " ".join(rng.choices(STORIES, k=rng.choice([1, 2, 30])))
        sampling: dict[str, Any] = {"seed": seed, "temperature": rng.choice([0, 0.8])}
        limit = rng.choice([1, 16, 64])
        completion = generator.stream(
            prompt, max_new_tokens=limit, draft=cfg.draft, draft_length=DRAFT_LENGTH, **sampling
        )
        cases.append(({"model": "any", "prompt": prompt, "max_tokens": limit, **sampling}, completion.finish()["text"]))
    return cases


def one_request(client: openai.OpenAI, case: Case, rng: random.Random) -> str:
    request, expected = case
    kind = rng.choices(["whole", "streamed", "hung up", "bad"], [4, 4, 1, 1])[0]
    if kind == "bad":
        fault: dict[str, Any] = rng.choice([{"temperature": 9}, {"tools": [{}]}, {"prompt": "long " * 99_999}])
        try:
            client.completions.create(**request, extra_body=fault)
        except openai.BadRequestError:
            return "refused, as it should be"
        return "WRONG"
    if kind == "whole":
        text = client.completions.create(**request).choices[0].text
    else:
        with client.completions.create(**request, stream=True) as stream:
            if kind == "hung up":
                return "hung up after a chunk" if rng.random() < 0.5 and next(stream) else "hung up at once"
            text = "".join(chunk.choices[0].text for chunk in stream)
    return f"{kind}, and right" if text == expected else "WRONG"


def main(argv: list[str] | None = None) -> None:
    cfg = Flags(__doc__, SoakConfig, argv=argv).build(SoakConfig)
    cases = solo_runs(cfg)
    flags = ["--ckpt", cfg.ckpt, "--engine", "fused", "--draft", cfg.draft, "--draft-length", str(DRAFT_LENGTH)]
    command = [sys.executable, str(SERVE), *flags, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            url = next(line.split()[-1] for line in server.stderr if line.startswith("serving at"))
            end = time.monotonic() + 60 * cfg.minutes

            def hold(seed: int) -> Counter[str]:
                client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
                rng = random.Random(seed)
                outcomes: Counter[str] = Counter()
                while time.monotonic() < end:
                    outcomes[one_request(client, rng.choice(cases), rng)] += 1
                return outcomes

            with ThreadPoolExecutor(cfg.clients) as pool:
                counts = pool.map(hold, range(cfg.clients))
                for tenth in range(1, 11):
                    time.sleep(6 * cfg.minutes)
                    (resident,) = re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())
                    print(f"{tenth * cfg.minutes / 10:.1f} minutes: {int(resident) / 1024:.0f} MB", flush=True)
                total = sum(counts, Counter[str]())
        finally:
            server.terminate()
        print(f"the server ended with: {server.communicate()[1].strip()}")
    print(dict(total))
    require(not total["WRONG"], f"{total['WRONG']} answers were wrong")


if __name__ == "__main__":
    run_script(main)
