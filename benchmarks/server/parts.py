"""The server's throughput, longest stall and replies to many clients, each against the engine alone, in turns."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterator
from functools import partial
from statistics import mean, median
from typing import Any

from transformers import AutoTokenizer

from benchmarks.method import BATCH_SIZE
from benchmarks.models import SMOLLM2
from benchmarks.processes import progress
from benchmarks.server.client import CHAT_APIS, Server, Streamed, serving
from benchmarks.serving.comparisons import Line, greedy, timed
from benchmarks.serving.workloads import DRAFT_MODEL
from optimum_ext import NeuronModelForCausalLM, SamplingParams
from optimum_ext.chat.forms import COMMON_CALLS, HERMES, CallForm, Pairs, ReplyForm
from optimum_ext.chat.replies import ReplyFormat
from optimum_ext.engine.detokenizer import Detokenizer

SETTINGS: dict[str, Any] = {"target": "cpu", "require_compiled": True, "batch_size": BATCH_SIZE}
SETTINGS |= {"is_prefix_caching": True, "is_chunked_prefill": True}
ROUNDS = 7
PROMPT, NEW, LEAST_SHARE = 16, 128, 0.9
LONG_PROMPT, MOST_WAIT = 2048, 1.25
REQUESTS, CLIENTS, HANGING_UP, MOST_GROWTH = 2000, 200, 0.2, 0.02
WORDS = "why how sky sea blue rain code sort list bread salt train city moon song count seven cold old write".split()  # noqa: SIM905
EARLY, LATE, MOST_SLOWING = 500, 5000, 1.2


def _prompts(count: int, length: int = PROMPT) -> list[list[int]]:
    return [random.choices(SMOLLM2.ordinary_tokens, k=length) for _ in range(count)]


def _median_and_range(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def throughput() -> Iterator[Line]:
    """Tokens a second with short prompts and long answers, where the server's overhead is largest."""
    engine = NeuronModelForCausalLM.from_pretrained(SMOLLM2.id, **SETTINGS).engine

    async def ask(server: Server) -> None:
        streams = [Streamed() for _ in range(BATCH_SIZE)]
        await asyncio.gather(*map(server.stream, _prompts(BATCH_SIZE), itertools.repeat(NEW), streams))
        if {stream.tokens for stream in streams} != {NEW}:
            raise SystemExit("A stream was cut short.")

    with serving(SMOLLM2.id, SETTINGS) as server:
        sides = lambda: engine.generate(_prompts(BATCH_SIZE), greedy(NEW)), lambda: asyncio.run(ask(server))
        rounds = []
        for order in [1, *[1, -1] * ROUNDS]:  # each goes first as often, after a round that warms both up
            rounds.append([BATCH_SIZE * NEW / timed(side) for side in sides[::order]][::order])
    del rounds[0]
    alone, served = map(median, zip(*rounds, strict=True))
    ratios = [ours / theirs for theirs, ours in rounds]
    name, measured = (
        f"{BATCH_SIZE} streaming clients, against the engine alone",
        f"{served:.0f} and {alone:.0f} tokens/s",
    )
    yield Line(name, measured, _median_and_range(ratios), f"at least {LEAST_SHARE}", median(ratios) >= LEAST_SHARE)


def stall() -> Iterator[Line]:
    engine, others = NeuronModelForCausalLM.from_pretrained(SMOLLM2.id, **SETTINGS).engine, BATCH_SIZE - 1

    def steps(prompts: list[list[int]], new: int) -> list[float]:
        for prompt in prompts:
            engine.add_request(prompt, greedy(new))
        return [timed(engine.step) for _ in iter(engine.has_unfinished, False)]

    async def longest_wait(server: Server) -> float:
        streams, arrival = [Streamed() for _ in range(others)], Streamed()
        running = asyncio.gather(*map(server.stream, _prompts(others), itertools.repeat(48), streams))
        while min(len(stream.times) for stream in streams) < 8:
            await asyncio.sleep(0.01)
        sent = time.perf_counter()
        await server.stream(_prompts(1, LONG_PROMPT)[0], 1, arrival)
        await running
        # Of the streams that got a chunk for every token: part of a character waits for the next step by design.
        whole = [stream.times for stream in streams if len(stream.times) == stream.tokens]
        return max(b - a for times in whole for a, b in itertools.pairwise(times) if b > sent and a < arrival.times[0])

    rounds = []
    with serving(SMOLLM2.id, SETTINGS) as server:
        for _ in range(1 + ROUNDS):
            chunks, step = steps(_prompts(1, LONG_PROMPT), 1), median(steps(_prompts(others), 16))
            rounds.append((asyncio.run(longest_wait(server)), max(chunks), mean(chunks), step))
    wait, slowest, usual, step = (1e3 * median(column) for column in zip(*rounds[1:], strict=True))
    ratios = [waited / (chunk + decode) for waited, chunk, _, decode in rounds[1:]]
    yield Line(
        f"longest stall of {others} streams during a {LONG_PROMPT:,}-token prefill ÷ (slowest chunk + decode step)",
        f"{wait:.0f} ms, over {slowest:.0f} + {step:.0f} (the mean chunk takes {usual:.0f})",
        _median_and_range(ratios),
        f"at most {MOST_WAIT}",
        median(ratios) <= MOST_WAIT,
    )


def parsing() -> Iterator[Line]:
    """The time to detokenize and parse a token, late in a reply and early in it."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2.id)
    pairs = Pairs("\n<parameter=", ">\n", ">\n", "\n</parameter>")
    xml = CallForm("<tool_call>\n<function=", "", "\n</function>\n</tool_call>", "pairs", after_name=">", pairs=pairs)
    reply = ReplyFormat(form=ReplyForm(calls=(xml, *COMMON_CALLS)), tools={"write": {"text": ("string",)}})
    long, short = ([{"name": "write", "arguments": {"text": "if a < b: f({c})\n" * lines}}] for lines in (LATE // 4, 1))
    texts = {
        "reasoning": f"<think>{long[0]['arguments']}",
        "one long call in JSON": HERMES.write(long),
        "one long call in XML": xml.write(long),
        "many calls": HERMES.write(short * (LATE // 10)),
    }
    for name, text in texts.items():
        ids, rounds = tokenizer.encode(text), []
        for _ in range(ROUNDS):
            reader, tokens, times = Detokenizer(tokenizer, [], SamplingParams(), reply), [], []
            for token in ids[: LATE + EARLY // 2]:
                tokens.append(token)
                times.append(timed(partial(reader.read, tokens)))
            rounds.append([mean(times[at - EARLY // 2 : at + EARLY // 2]) for at in (EARLY, LATE)])
        early, late = (1e6 * median(column) for column in zip(*rounds, strict=True))
        ratios, target = [b / a for a, b in rounds], f"at most {MOST_SLOWING}"
        title, measured = f"parsing token {LATE:,} of {name}, over token {EARLY}", f"{late:.0f} and {early:.0f} µs"
        yield Line(title, measured, _median_and_range(ratios), target, median(ratios) <= MOST_SLOWING)


def crowd() -> Iterator[Line]:
    """Compare many clients' replies with the engine's. In float32 a reply doesn't depend on the rest of its batch."""
    settings: dict[str, Any] = SETTINGS | {"torch_dtype": "float32", "sequence_length": 128}
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=rng.randint(2, 12))) for _ in range(REQUESTS)]
    counts = [rng.randint(8, 16) for _ in prompts]
    patience = [rng.randrange(4) if index % round(1 / HANGING_UP) == 0 else None for index in range(REQUESTS)]
    streams, memory = [Streamed() for _ in prompts], dict[int, float]()
    progress("The engine's own replies")
    with NeuronModelForCausalLM.from_pretrained(DRAFT_MODEL, **settings) as model:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        expected = [output.content or "" for output in model.engine.generate(chats, list(map(greedy, counts)))]

    async def run(server: Server) -> None:
        waiting, ended = iter(range(REQUESTS)), itertools.count(1)

        async def client() -> None:
            for index in waiting:
                api = CHAT_APIS[index % len(CHAT_APIS)]
                await server.chat(api, prompts[index], counts[index], streams[index], patience[index])
                memory[next(ended)] = server.megabytes()

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await asyncio.sleep(1)

    with serving(DRAFT_MODEL, settings) as server:
        asyncio.run(run(server))
        held = server.metric("kv_pages") - server.metric("kv_free_pages")
    lost = sum(
        stream.tokens != count for stream, count, left in zip(streams, counts, patience, strict=True) if left is None
    )
    wrong = sum(
        stream.text != (text if stream.tokens else text[: len(stream.text)])
        for stream, text in zip(streams, expected, strict=True)
    )
    name = f"{REQUESTS:,} requests from {CLIENTS} clients of the three chat APIs, {HANGING_UP:.0%} hanging up"
    faults = f"{lost} lost, {wrong} not the engine's own reply, {held:.0f} pages still held"
    yield Line(name, faults, f"{lost + wrong + held:.0f}", "0", not (lost or wrong or held))
    sizes = [memory[REQUESTS * quarter // 4] for quarter in range(1, 5)]
    growth = sizes[-1] / sizes[0] - 1
    measured = ", ".join(f"{size:,.0f}" for size in sizes) + " MiB"
    yield Line("its memory after each quarter", measured, f"{growth:+.1%}", "flat", growth < MOST_GROWTH)
