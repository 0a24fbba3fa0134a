"""Reading a batch job's input, which needs no model."""

import csv
import gzip
import io
import json

import pytest

from optimum_ext import SamplingParams, errors
from optimum_ext.cli.batch_input import read_rows
from optimum_ext.cli.batch_output import echo

PROMPTS = ['Café, "please"; now', "Two\n\nlines\twith a tab", "x" * 140_000]


@pytest.fixture
def read(tmp_path):
    def run(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(tmp_path / name)

    return run


def request(row):
    prompt, params = row.request(SamplingParams(), False)
    return prompt, params.model_dump(exclude_unset=True)


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding", "hint"),
    [
        ("a.csv", ",", "utf-8", ""),
        ("a.CSV", ";", "utf-8-sig", "sep=;\r\n"),
        ("a.tsv", "\t", "utf-8", ""),
        ("unicode.txt", "\t", "utf-16", ""),
    ],
)
def test_a_table_reads_as_the_csv_module_wrote_it(name, delimiter, encoding, hint, read):
    cells = [["", "Prompt", "Max tokens", "stop", "label", ""], [0, PROMPTS[0], 8, '["a", "b"]', "007", ""], [""] * 6]
    cells += [[1, PROMPTS[1], "", "[end", "", ""], [2, PROMPTS[2]]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(cells)
    rows = read(name, (hint + text.getvalue()).encode(encoding))
    options = [{"max_tokens": 8, "stop": ("a", "b")}, {"stop": ("[end",)}, {}]
    assert list(map(request, rows)) == list(zip(PROMPTS, options, strict=True))
    assert echo(rows[0]) == {"column 1": "0", "prompt": PROMPTS[0], "label": "007"}
    assert [row.line - bool(hint) for row in rows] == [2, 4, 7]


@pytest.mark.parametrize("first", ["List synonyms: quick,prompt,swift", "quick,prompt,swift"])
def test_a_prompt_that_has_the_word_prompt_is_no_header(first, read):
    assert [request(row)[0] for row in read("a.txt", f"{first}\nHi")] == [first, "Hi"]


@pytest.mark.parametrize(("name", "header", "row"), [("a.tsv", "id\tprompt", "1\t"), ("a.csv", "prompt", "")])
def test_a_table_that_was_written_without_quoting_keeps_its_quotes(name, header, row, read):
    assert [request(each)[0] for each in read(name, f'{header}\n{row}"Hello" she said\n')] == ['"Hello" she said']


def test_nan_in_the_users_own_data_becomes_null(read):
    (row,) = read("a.jsonl", json.dumps({"prompt": "A", "scores": [float("nan"), 1.5]}))
    assert (request(row), echo(row)) == (("A", {}), {"prompt": "A", "scores": [None, 1.5]})


def test_a_single_column_keeps_the_commas_that_a_european_spreadsheet_leaves_unquoted(read):
    assert [request(row)[0] for row in read("a.csv", 'prompt\nYes, please\n"A; b"\n')] == ["Yes, please", "A; b"]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"1,Yes, please", "3 cells, but the header has 2"), (b"caf\xe9,A", "not valid UTF-8")]
)
def test_a_tables_bad_row_fails_alone(content, cause, read):
    bad, good = read("a.csv", b"label,prompt\n" + content + b"\n2,B")
    with pytest.raises(errors.InputError, match=cause):
        request(bad)
    assert request(good) == ("B", {})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", (json.dumps({"prompt": "A"}, indent=2) + "\n") * 2, "pretty-printed JSON object at line 1"),
        ("a.jsonl", '{"prompt": "A"}\n{"prompt": "B",\n "seed": 1}', "pretty-printed JSON object at line 2"),
        ("a.txt", '{"messages": [\n  {"role": "user", "content": "A"}\n]}\n' * 2, "pretty-printed"),
        ("a.xls", "prompt\nA", "workbook"),
        ("a.txt", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0\nA", "binary"),
        ("a", gzip.compress(b"A\nB", mtime=0), "binary"),
        ("a.txt", "{\\rtf1\\ansi\nA}", "formatted document"),
        ("a.csv", "question,answer\nA,B", "no prompt column: its first row is 'question,answer'"),
        ("a.csv", "prompt,Prompt\nA,B", "two columns named 'prompt'"),
        ("a.csv", 'id,prompt\n1,A\n2,"B\n3,C', "quote that doesn't close its cell, in the row at line 3"),
        ("a.csv", "id,prompt\n", "no rows"),
    ],
)
def test_a_file_of_another_kind_is_refused_with_the_cause(name, content, cause, read):
    with pytest.raises(errors.InputError, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"topP": 1}, "Did you mean 'top_p'"),
        ({"stops": "."}, "Did you mean 'stop'"),
        ({"num_beams": 4}, "num_beams is an option of generation"),
        ({"do_sample": False}, "do_sample is an option of generation"),
        ({"system": "Be brief."}, "system is an option of generation"),
        ({"parameters": {"label": 1}}, "no setting 'label'"),
    ],
)
def test_a_key_that_was_meant_to_change_the_answer_is_an_error(extra, cause, read):
    with pytest.raises(errors.InputError, match=cause):
        request(*read("a.jsonl", json.dumps({"prompt": "A"} | extra)))


def test_the_columns_of_ordinary_data_sets_are_passed_through(read):
    names = "topic step speed prompt_id message num_tokens n_tokens answer options input self n num_beams".split()  # noqa: SIM905
    given = {"prompt": "A"} | dict.fromkeys(names, 1)
    (row,) = read("a.jsonl", json.dumps(given))
    assert (request(row), echo(row)) == (("A", {}), given)
