"""Embeds sentences of mixed lengths with each engine, in each precision that it has, and prints a table."""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.cpu import cpu_model
from benchmarks.entries import threads
from benchmarks.formats import OURS
from benchmarks.method import add_rounds_option
from benchmarks.peers import Peers, add_cache_option
from benchmarks.processes import progress, run
from benchmarks.serving.comparisons import Line, print_lines

MODELS = {"all-MiniLM-L6-v2": 1000, "all-mpnet-base-v2": 200}  # with the texts that each embeds
PEERS = {
    "float32": ("sentence-transformers", "ONNX Runtime"),  # the first is the reference
    "bfloat16": ("sentence-transformers",),
    "int8": ("ONNX Runtime",),
}
PACKAGES = {
    "sentence-transformers": ("sentence-transformers==6.3.0", "transformers==5.27.1"),
    "ONNX Runtime": ("onnxruntime==1.32.0", "onnx", "transformers==4.46.3"),  # whose graphs its fusions know
}
LEAST_RATIO = 1.5


def mixed_texts(count: int) -> list[str]:
    """Sentences of Python's reference manual, and one whole paragraph for every four of them."""
    paragraphs = sorted({" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")} - {""})
    sentences = [each for paragraph in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", paragraph)]
    chooser = random.Random(0)
    return [chooser.choice(sentences if index % 5 else paragraphs) for index in range(count)]


def measure(name: str, cache: Path, rounds: int) -> Iterator[Line]:
    pythons = {peer: Peers(cache).python(needed[0].partition("=")[0], needed) for peer, needed in PACKAGES.items()}
    reference = None
    (folder := cache / name).mkdir(exist_ok=True)
    (folder / "texts.json").write_text(json.dumps(mixed_texts(MODELS[name])), encoding="utf-8")
    for precision, peers in PEERS.items():
        speeds, cosines = dict[str, float](), dict[str, float]()
        for engine in (*peers, OURS) * rounds:
            program = pythons.get(engine, sys.executable), "-m", "benchmarks.embeddings.engines"
            seconds = float(run(*program, engine, precision, f"sentence-transformers/{name}", folder).split()[-1])
            progress(f"{name}, {precision}, {engine}: {MODELS[name] / seconds:,.1f} texts/s")
            speeds[engine] = max(MODELS[name] / seconds, speeds.get(engine, 0))
            embeddings = np.load(folder / "embeddings.npy")
            reference = embeddings if reference is None else reference
            cosines[engine] = ((embeddings * reference).sum(1) / np.linalg.norm(embeddings, axis=1)).min()
        ratio = speeds[OURS] / max(speeds[peer] for peer in peers)
        measured = "; ".join(f"{engine} {speeds[engine]:,.0f} ({cosines[engine]:.4f})" for engine in (OURS, *peers))
        yield Line(f"{name}, {precision}", measured, f"{ratio:.2f} times", f"{LEAST_RATIO}", ratio >= LEAST_RATIO)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    add_rounds_option(parser)
    add_cache_option(parser)
    arguments = parser.parse_args()
    lines = (line for name in arguments.models for line in measure(name, arguments.cache_dir, arguments.rounds))
    print_lines(lines, "embeddings")
    print(f"\n- Texts/s, with the least cosine to float32's embedding, on {threads()} cores of {cpu_model()}.")


if __name__ == "__main__":
    main()
