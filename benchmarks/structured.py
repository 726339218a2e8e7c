"""Schemas and tool calls: how many are served, valid and right, and how fast, beside llama-server. All is greedy.

    python -m benchmarks.structured --ckpt ibm-granite/granite-4.0-350m --quantize int8 \\
        --schemas schemas.jsonl --tool-calls tool_calls.jsonl --llama-cpp build/bin

The part `calls` scores tool calls in batches. `speed` scores and times them one by one, and `servers` over HTTP.
A line of --schemas has a `schema`. A line of --tool-calls has `messages`, `tools` and the right `calls`, each as
{name: {argument: [the values allowed]}}, where "" allows leaving it out.
"""

import json
import re
import statistics
import threading
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

from support.cli import Flags, run_script

from benchmarks.llama_cpp import LlamaCpp, PeerConfig, load_both
from config import LoadConfig, ServeConfig, Settings, SpecConfig, option, require
from dataio.records import read_records
from generate import Generator
from support.console import progress_bar
from workshop.runtime.batch import Order
from workshop.runtime.completion import Completion
from workshop.runtime.prefix_cache import PrefixCache
from workshop.runtime.prefix_pool import PrefixPool
from workshop.runtime.scheduler import Scheduler
from workshop.serving.answers import Json
from workshop.serving.app import Service, new_server
from workshop.serving.command import listen
from workshop.serving.constraints import answer_grammar
from workshop.serving.orders import OrderDesk
from workshop.serving.protocol import ChatBody, Refusal, parse

PARTS = ("schemas", "calls", "speed", "servers")
LLAMA_LOOKUP = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 7]
ASKING = [{"role": "user", "content": "Write a short example as JSON."}]  # the mask alone must make it fit
WAYS: dict[str, Json] = {"no constraint": {"grammar": None}, "constrained": {}, "constrained, --spec": {"spec": True}}


@dataclass(frozen=True)
class StructuredConfig(Settings):
    """What to measure."""

    schemas: str | None = option(None, "a JSON Lines file, for the part schemas")
    tool_calls: str | None = option(None, "a JSON Lines file, for the other parts")
    parts: tuple[str, ...] = option((), "schemas, calls, speed or servers (default: all)", nargs="+")
    num_samples: int | None = option(None, "decode this many, evenly spaced; all are compiled (default: all)", min=0)
    parallel: int = option(16, "requests at once, where nothing is timed", min=1)
    max_new_tokens: int = option(256, "for each request", min=1)


def order_for(generator: Generator, request: Json) -> Order:
    """What the server would decode."""
    body = parse(ChatBody, json.dumps(request).encode())
    orders = OrderDesk(generator, {}, {}, generator.context).chat_orders(body)
    return Order(orders.prompts[0], 0, orders.options | {"grammar": answer_grammar(body, generator.tokenizer)})


def served_sample(generator: Generator, requests: list[Json], count: int | None) -> list[int]:
    """Compiles them all. Returns the numbers of some that the server takes."""
    served = []
    refusals: Counter[str] = Counter()
    for number, request in enumerate(requests):
        try:
            order_for(generator, request)
            served.append(number)
        except Refusal as refusal:
            refusals[refusal.message[:160]] += 1
    print(f"\n{len(served)} of {len(requests)} are served", flush=True)
    for message, times in refusals.most_common():
        print(f"  {times} x {message}")
    count = len(served) if count is None else min(count, len(served))
    return [served[i * len(served) // count] for i in range(count)]


def is_valid(value: object, schema: Json) -> bool:
    from jsonschema.validators import validator_for  # of requirements-dev.txt, which --help must not need

    return validator_for(schema)(schema).is_valid(value)


def measure_schemas(generator: Generator, schemas: list[Json], common: Json, cfg: StructuredConfig) -> None:
    formats = [{"type": "json_schema", "json_schema": {"schema": schema}} for schema in schemas]
    requests = [common | {"messages": ASKING, "response_format": each} for each in formats]
    sample = served_sample(generator, requests, cfg.num_samples)
    completions = generator.stream_many((order_for(generator, requests[number]) for number in sample), cfg.parallel)
    verdicts = []
    for number, completion in zip(progress_bar(sample), completions, strict=True):
        meta = completion.finish()
        if meta["finish_reason"] == "eos":
            verdicts.append(is_valid(json.loads(meta["text"]), schemas[number]))
            if not verdicts[-1]:
                print(f"  invalid for schema {number + 1}: {meta['text']}")
    print(f"of {len(sample)} answers, {len(verdicts)} finished, and {sum(verdicts)} of those are valid", flush=True)


def json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def calls_in(text: str) -> list[Any]:
    """More lenient than the server, for the sake of an answer with no constraint."""
    return [*map(json_or_none, re.findall(r"(?s)<tool_call>(.*?)</tool_call>", text))]


def is_valid_call(call: Any, tools: list[Json]) -> bool:
    functions = [tool["function"] for tool in tools]
    named = [function for function in functions if isinstance(call, dict) and function["name"] == call.get("name")]
    return any(is_valid(call.get("arguments"), function["parameters"]) for function in named)


def fits(value: Any, wanted: Any) -> bool:
    """As on the Berkeley leaderboard, a text's case, spaces and some punctuation do not count."""
    if isinstance(value, dict) and isinstance(wanted, dict):
        has_each = (any(fits(value.get(key, ""), each) for each in allowed) for key, allowed in wanted.items())
        return value.keys() <= wanted.keys() and all(has_each)
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(fits, value, wanted))
    if isinstance(value, str) and isinstance(wanted, str):
        return len({re.sub(r"[ ,./_*^-]", "", text.lower()) for text in (value, wanted)}) == 1
    return value == wanted


def score(calls: list[Any], row: Json) -> Counter[str]:
    """A request is right if it has just the right calls, in any order."""
    valid = [{call["name"]: call["arguments"]} for call in calls if is_valid_call(call, row["tools"])]
    wanted = [{name: [arguments] for name, arguments in call.items()} for call in row["calls"]]
    is_right = len(calls) == len(valid) and any(fits(valid, list(order)) for order in permutations(wanted))
    return Counter(requests=1, calls=len(calls), valid=len(valid), right=int(is_right))


def print_table(columns: list[str], rows: dict[str, list[object]]) -> None:
    print(f"| | {' | '.join(columns)} |")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


def scores_in(total: Counter[str]) -> list[object]:
    return [f"{total['valid']} of {total['calls']}", f"{total['right']} of {total['requests']}"]


def measure_calls(generator: Generator, cases: list[tuple[Json, Json]], parallel: int) -> None:
    """Both ways take a group in turn, so that its prompts are read once."""
    pool = PrefixPool(generator.target_engine, parallel)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for first in progress_bar(range(0, len(cases), parallel)):
        group = [(row, order_for(generator, request)) for row, request in cases[first : first + parallel]]
        for way in ("no constraint", "constrained"):
            scheduler = Scheduler(generator.target_engine)
            requests = [generator.request(order.prompt, prefix=pool, **order.options | WAYS[way]) for _, order in group]
            for request in requests:
                scheduler.add(request)
            for (row, _), request in zip(group, requests, strict=True):
                totals[way] += score(calls_in(request.completion.finish()["text"]), row)
    print_table(["valid calls", "right requests"], {way: scores_in(total) for way, total in totals.items()})


def measure_speed(generator: Generator, cases: list[tuple[Json, Json]]) -> None:
    """The ways take turns on each request, whose prompt is read before the clock starts."""
    prefix = PrefixCache(generator.target_engine)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    seconds: dict[str, list[float]] = defaultdict(list)  # of each pass
    outside: dict[str, list[float]] = defaultdict(list)  # what of that was not the engine's

    def start(order: Order, options: Json) -> Completion:
        return generator.stream(order.prompt, prefix=prefix, **order.options | options)

    for row, request in progress_bar(cases):
        order = order_for(generator, request)
        start(order, {"spec": True, "max_new_tokens": 1}).finish()
        for way, options in WAYS.items():
            completion = start(order, options)
            records: list[Any] = []
            completion.readers.append(records.append)
            meta = completion.finish()
            seconds[way] += [record.seconds for record in records]
            outside[way] += [record.seconds - record.verify_seconds for record in records]
            totals[way] += score(calls_in(meta["text"]), row) + Counter(tokens=meta["tokens"])
    rates = {way: totals[way]["tokens"] / sum(seconds[way]) for way in WAYS}
    rows = {}
    for way, total in totals.items():
        speed = [rates[way], rates[way] / rates["constrained"], total["tokens"] / len(seconds[way])]
        times = [1e3 * statistics.mean(seconds[way]), 1e3 * statistics.mean(outside[way])]
        rows[way] = [*scores_in(total), *(f"{figure:.2f}" for figure in speed + times)]
    columns = ["tokens/s", "over constrained", "accepted length", "ms a pass", "of that, outside the engine"]
    print_table(["valid calls", "right requests", *columns], rows)
    added = statistics.mean(outside["constrained"]) - statistics.mean(outside["no constraint"])
    print(f"outside the engine, a mask adds {added / statistics.mean(seconds['no constraint']):.1%} to a step")


@contextmanager
def our_server(generator: Generator, spec: bool) -> Iterator[int]:
    server = new_server(Service(generator, "ours", ServeConfig(), {}, SpecConfig(spec=spec)))
    with listen(ServeConfig(port=0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def ask(port: int, request: Json) -> Json:
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    sent = urllib.request.Request(url, json.dumps(request).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sent) as response:
        return json.load(response)


def measure_servers(generator: Generator, peer: LlamaCpp | None, cases: list[tuple[Json, Json]]) -> None:
    """Whole requests by the client's clock. The servers take turns, and each reuses what it can of earlier prompts."""
    servers = {"ours": our_server(generator, False), "ours, --spec": our_server(generator, True)}
    if peer:
        servers[peer.name] = peer.server()
        servers[f"{peer.name}, ngram"] = peer.server(*LLAMA_LOOKUP)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    seconds: dict[str, float] = defaultdict(float)
    with ExitStack() as stack:
        ports = {name: stack.enter_context(server) for name, server in servers.items()}
        for port in ports.values():  # the warm-up
            ask(port, cases[0][1] | {"tools": [{"type": "function", "function": {"name": "wait"}}], "max_tokens": 8})
        for row, request in progress_bar(cases):
            for name, port in ports.items():
                time.sleep(0.05)  # until the last server's threads have stopped spinning
                began = time.perf_counter()
                answer = ask(port, request)
                seconds[name] += time.perf_counter() - began
                made = [call["function"] for call in answer["choices"][0]["message"].get("tool_calls", ())]
                calls = [call | {"arguments": json_or_none(call["arguments"])} for call in made]
                usage = {key: answer["usage"][key] for key in ("prompt_tokens", "completion_tokens")}
                totals[name] += score(calls, row) + Counter(usage)
    rows = {}
    for name, total in totals.items():
        times = [f"{seconds[name] / len(cases):.2f}", f"{seconds[name] / seconds['ours, --spec']:.2f}"]
        rows[name] = [*scores_in(total), total["prompt_tokens"], total["completion_tokens"], *times]
    columns = ["prompt tokens", "new tokens", "seconds a request", "over ours, --spec"]
    print_table(["valid calls", "right requests", *columns], rows)


def rows_of(file: str, *keys: str) -> list[Any]:
    rows = []
    for where, row in read_records(Path(file), keys):
        require(isinstance(row, dict) and row.keys() >= set(keys), f"{where} needs the keys {', '.join(keys)}")
        rows.append(row)
    return rows


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, StructuredConfig, LoadConfig, PeerConfig, argv=argv)
    cfg = flags.build(StructuredConfig)
    parts = set(cfg.parts or PARTS)
    require(parts <= set(PARTS), f"--parts takes {', '.join(PARTS)}")
    require(cfg.schemas or "schemas" not in parts, "give --schemas, or choose other --parts")
    require(cfg.tool_calls or parts == {"schemas"}, "give --tool-calls, or choose --parts schemas")
    schemas = [row["schema"] for row in rows_of(cfg.schemas, "schema")] if cfg.schemas else []
    rows = rows_of(cfg.tool_calls, "messages", "tools", "calls") if cfg.tool_calls else []
    generator, peer = load_both(flags)
    common: Json = {"temperature": 0, "max_tokens": cfg.max_new_tokens}
    common["chat_template_kwargs"] = {"enable_thinking": False}
    if "schemas" in parts:
        measure_schemas(generator, schemas, common, cfg)
    if parts == {"schemas"}:
        return
    requests = [common | {"messages": row["messages"], "tools": row["tools"]} for row in rows]
    requests = [request | {"parallel_tool_calls": True} for request in requests]  # which llama-server must be told
    cases = [(rows[number], requests[number]) for number in served_sample(generator, requests, cfg.num_samples)]
    if cases and "calls" in parts:
        measure_calls(generator, cases, cfg.parallel)
    if cases and "speed" in parts:
        measure_speed(generator, cases)
    if cases and "servers" in parts:
        measure_servers(generator, peer, cases)


if __name__ == "__main__":
    run_script(main)
