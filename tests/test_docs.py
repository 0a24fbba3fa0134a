import ast
import re

import pytest

from docs.generate import generated
from optimum_ext.cli import main
from tests.pages import PAGES, ROOT, arguments_of, examples

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


def test_the_generated_files_are_up_to_date():
    assert [path for path, text in generated().items() if (ROOT / path).read_text() != text] == [], "run `make docs`"


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
            path,
            anchor,
        )


@each_page
def test_every_example_is_python_or_a_command_with_flags_that_exist(page, monkeypatch):
    """test_examples.py runs them."""
    monkeypatch.setattr(main, "run", lambda *_: 0)
    for language, text in examples(page):
        if language == "python":
            ast.parse(text)
        elif text.startswith("optimum-cli"):
            assert main.main(arguments_of(text)) == 0
