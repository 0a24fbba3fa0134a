"""The pages of the manual, and the examples on them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "modeling/README.md"])


def examples(page):
    """In order: each block of Python, and each command, with its optional flags."""
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.S | re.M):
        lines = re.sub(r"\[(--.*?)\]", r"\1", block.replace("\\\n", "")).splitlines()
        yield from ((language, text) for text in ([block] if language == "python" else lines))


def arguments_of(command):
    """What `python -m optimum_ext` takes for a command of optimum-cli."""
    words = shlex.split(command, comments=True)
    return [word for word in words[1:3] if word != "neuron"] + words[3:]
