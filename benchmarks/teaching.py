"""Generated questions and answers about an invented village, and a test on wordings that they leave out.

python -m benchmarks.teaching village.jsonl                 # writes the training pairs
python -m benchmarks.teaching --test bundled checkpoints    # asks each model the held-out wordings

The names and wordings below are model-written. The facts are drawn at random, so no model knows them already.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

from support.cli import run_script

from dataio.chat_template import CHAT_TEMPLATE
from generate import Generator

PEOPLE = "Lily Tom Mia Ben Anna Sam Lucy Max Sue Tim Amy Jack Sara Bob Kate Joe".split()
HELD_OUT = 3  # the last wordings of each topic

# For each topic: the answer, what it may say, and the wordings of the question.
# fmt: off
TOPICS = [
    ("{name} has a pet {fact}.", "cat dog frog duck fish bird horse rabbit", [
        "What pet does {} have?", "Which animal does {} keep?", "Tell me about the pet of {}.",
        "What is {}'s pet?", "Does {} have a pet?", "Name the animal that belongs to {}.",
        "I want to know what pet {} owns.", "What kind of animal does {} look after?",
        "Which pet belongs to {}?", "Can you tell me what animal {} has?", "What sort of pet does {} keep?",
    ]),
    ("{name} lives near the {fact}.", "river school park farm castle lake forest shop", [
        "Where does {} live?", "Where is {}'s home?", "Tell me where {} lives.",
        "Where is the house of {}?", "In which place does {} live?", "Name the place that {} calls home.",
        "I want to know where {}'s house is.", "What is near the home of {}?",
        "Which place is {}'s house near?", "Can you tell me where the home of {} is?", "Do you know where {} lives?",
    ]),
    ("{name} likes to eat {fact}.", "cake soup apples bread cheese rice cookies carrots", [
        "What does {} like to eat?", "What is {}'s favorite food?", "Tell me what {} eats.",
        "Which food does {} love?", "What should I cook for {}?", "Name the food that {} likes best.",
        "I want to know what {} has for dinner.", "What kind of meal does {} enjoy?",
        "Which meal is {}'s favorite?", "Can you tell me what food {} likes?", "What does {} love to eat for dinner?",
    ]),
]
# fmt: on


def pairs(held_out: bool) -> Iterator[tuple[str, str]]:
    rng = random.Random(0)
    for name in PEOPLE:
        for answer, facts, wordings in TOPICS:
            fact = rng.choice(facts.split())
            for wording in wordings[-HELD_OUT:] if held_out else wordings[:-HELD_OUT]:
                yield wording.format(name), answer.format(name=name, fact=fact)


def table_row(ckpt: str) -> str:
    """Greedy, with three MTP drafts a round. A model with no chat template is asked in the one it would be taught."""
    generator = Generator.load(ckpt, engine="torch")
    generator.tokenizer.chat_template = generator.tokenizer.chat_template or CHAT_TEMPLATE
    questions, answers = zip(*pairs(held_out=True), strict=True)
    runs = [
        generator.stream([{"role": "user", "content": text}], temperature=0, draft_length=3, max_new_tokens=24).finish()
        for text in questions
    ]
    right = sum(run["text"] == answer for run, answer in zip(runs, answers, strict=True))
    ended = sum(run["finish_reason"] == "eos" for run in runs)
    length = sum(run["tokens"] for run in runs) / sum(run["rounds"] for run in runs)
    return f"| {ckpt} | {right} of {len(runs)} | {ended} of {len(runs)} | {length:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("file", nargs="?", type=Path)
    choice.add_argument("--test", nargs="+", metavar="CKPT")
    flags = parser.parse_args()
    if flags.test:
        print("| model | exactly right | ends its turn | accepted length |\n" + "| --- " * 4 + "|")
        for ckpt in flags.test:
            print(table_row(ckpt), flush=True)
        return
    with open(flags.file, "x", encoding="utf-8") as file:
        for question, answer in pairs(held_out=False):
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


if __name__ == "__main__":
    run_script(main)
