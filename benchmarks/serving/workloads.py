"""The requests of the serving benchmarks. OpenVINO's environment imports this, so it uses only the standard library."""

import random
from pydoc_data.topics import topics
from typing import NamedTuple

PREFIX_TOKENS, QUESTION_TOKENS = 1024, 32
REQUESTS, MEAN_PROMPT, MEAN_OUTPUT, LONGEST = 64, 48, 96, 512
WAITING = 1000
LOOKUP_TOKENS, DRAFT_TOKENS = 8, 3
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CODE = '''def summarise_orders(orders, discount):
    """Add up the orders of each customer, and apply the discount to large totals."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + order["price"] * order["quantity"]
    for name in totals:
        if totals[name] > 1000:
            totals[name] = round(totals[name] * (1 - discount), 2)
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for position, (name, total) in enumerate(ranked, start=1):
        print(f"{position}. {name}: {total}")
    return ranked'''
EDIT = f"```python\n{CODE}\n```\n\nRename the variable `totals` to `sums` in this code. Reply with the whole code only."


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def mixed_requests(tokens: range) -> list[Request]:
    """Requests of fresh random tokens, with the same exponentially distributed lengths every time."""
    lengths = random.Random(0)

    def length(mean: int) -> int:
        return min(LONGEST, 1 + int(lengths.expovariate(1 / mean)))

    return [Request(random.choices(tokens, k=length(MEAN_PROMPT)), length(MEAN_OUTPUT)) for _ in range(REQUESTS)]


def passages(count: int) -> list[str]:
    """Prompts in real English, since what sampling costs depends on how probability is spread."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    return [" ".join(words[24 * index : 24 * (index + 1)]) for index in range(count)]
