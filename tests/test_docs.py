import ast
import re
import shlex
from pathlib import Path

import pytest

from docs.generate import generated
from optimum_ext.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "modeling/README.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def test_the_generated_files_are_up_to_date():
    assert [path for path, text in generated().items() if (ROOT / path).read_text() != text] == [], "run `make docs`"


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (path, anchor)


@each_page
def test_every_example_is_python_or_a_command_with_flags_that_exist(page, monkeypatch):
    monkeypatch.setattr(main, "run", lambda *_: 0)
    for code in blocks(page, "python"):
        ast.parse(code)
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(re.sub(r"\[--.*?\]", "", line), comments=True)
        if words[:1] == ["optimum-cli"]:
            assert main.main([word for word in words[1:3] if word != "neuron"] + words[3:]) == 0
