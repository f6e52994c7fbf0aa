import csv
import json
import re
from pathlib import Path

import pytest

from optablate_lite.data import records
from optablate_lite.data.records import Record, read_records
from optablate_lite.data.text import MAX_BYTES


@pytest.fixture
def read(tmp_path):
    def read(name, content, required=("prompt",), optional=("counterfactual",)):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_records(path, required, optional)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'prompt,counterfactual\n"Oh, Zoë",b\nc,\n'),
        ("p.CSV", '\ufeffprompt,counterfactual\r\n"Oh, Zoë",b\r\nc'),
        ("p.csv", 'prompt,counterfactual\r"Oh, Zoë",b\rc, \r'),
        ("p.csv", "prompt;counterfactual\nOh, Zoë;b\nc;\n"),
        ("p.csv", "prompt\tcounterfactual\nOh, Zoë\tb\nc\t\n"),
        ("p.csv", "prompt|counterfactual\nOh, Zoë|b\nc|\n"),
        ("p.csv", "sep=:\nprompt:counterfactual\nOh, Zoë:b\nc:\n"),
        ("p.csv", ' Prompt , "COUNTERFACTUAL"\n"Oh, Zoë",b\nc,\n'),
        ("p.csv", '\nprompt,counterfactual\n,\n"Oh, Zoë",b\n\n \nc,\n,\n'),
        ("p.csv", '"My list\nPrompt;\n;\nprompt;counterfactual\nOh, Zoë;b\nc;\n'),
        ("p.csv", ',counterfactual,x,x,prompt,\n0,b,1,2,"Oh, Zoë",\n1,,3,4,c,\n'),
        ("p.csv", '```csv\nprompt,counterfactual\n"Oh, Zoë",b\nc,\n```\n'),
        ("p.tsv", "prompt\tcounterfactual\nOh, Zoë\tb\nc\t\n"),
        ("p.tsv", 'prompt,counterfactual\n"Oh, Zoë",b\nc,\n'),
        ("p.jsonl", '{"prompt": "Oh, Zoë", "counterfactual": "b"}\n{"prompt": "c"}'),
        ("p.json", '{"prompt": "Oh, Zoë", "counterfactual": "b"}\n{"prompt": "c"}'),
        ("p.jsonl", '[\n {"prompt": "Oh, Zoë",\n  "counterfactual": "b"},\n {"prompt": "c"}\n]'),
        ("p.csv", ',clean,corrupted,corrupted_hard,correct_idx\n7,"Oh, Zoë",b,x,11\n3,c,,y,12\n'),
        ("p.csv", 'clean,prompt,counterfactual\nyes,"Oh, Zoë",b\nno,c,\n'),
        (
            "p.json",
            '{"seq_labels": ["start"], "word_idxs": {"end": 1}, "prompts": [{"clean": "Oh, Zoë", '
            '"corrupt": "b", "answers": [" x"], "wrong_answers": [" y"]}, {"clean": "c"}]}',
        ),
        (
            "p.JSONL",
            '{" Prompt":"Oh, Zoë","counterfactual":"b","n":1}\r\n\r\n{"prompt":"c","counterfactual":null}',
        ),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(read, name, content):
    expected = [{"prompt": "Oh, Zoë", "counterfactual": "b"}, {"prompt": "c"}]
    assert [record.fields for record in read(name, content)] == expected


@pytest.mark.parametrize("suffix", ["txt", "csv", "tsv", "jsonl"])
def test_text_stays_as_typed(tmp_path, suffix):
    prompts = [" a ", "NA", "null", "007", "=1+1", "</script>", '"Hi," I said,', "# a;b|c\td", "a\xa0b\\n"]
    prompts += ["a\u2028b\x0cc\x85d\x1ce", "long " * 40_000]
    path = tmp_path / f"p.{suffix}"
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == "txt":
            file.write("\n".join(prompts))
        elif suffix == "jsonl":
            file.writelines(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in prompts)
        else:
            writer = csv.writer(file, delimiter="," if suffix == "csv" else "\t")
            writer.writerows([text] for text in ["prompt", *prompts])
    assert [record.fields["prompt"] for record in read_records(path, ["prompt"])] == prompts


def test_rows_are_numbered_as_the_user_sees_them(read):
    assert read("p.csv", 'Title\nprompt\n\n"a\r\nb"\nc\n') == [
        Record("p.csv, row 4", {"prompt": "a\nb"}),
        Record("p.csv, row 5 (line 6)", {"prompt": "c"}),
    ]
    assert read("p.csv", "sep=;\nprompt\na, b\n") == [Record("p.csv, row 2 (line 3)", {"prompt": "a, b"})]
    assert read("p.txt", "\na\n") == [Record("p.txt, row 2", {"prompt": "a"})]
    assert read("p.jsonl", '\n{"prompt": "a"}\n') == [Record("p.jsonl, row 2", {"prompt": "a"})]


def test_several_required_columns(read):
    assert read("p.csv", "label,text\n0, a\n", ["text", "label"], [])[0].fields == {
        "text": " a",
        "label": "0",
    }
    with pytest.raises(ValueError, match="no column 'label'"):
        read("p.csv", "text\na\n", ["text", "label"], [])
    with pytest.raises(ValueError, match="cannot hold text, label"):
        read("p.txt", "a\n", ["text", "label"], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "prompt\na\nOh, b\n", ", row 3: 2 cells, but the header names 1"),
        ("p.csv", "prompt\nOh,\n", ", row 2: 2 cells"),
        ("p.csv", "prompt,\nOh, b\n", ", row 2: 2 cells"),
        ("p.csv", 'prompt\na\n"b\nc\n', ", row 3: a quote is unclosed"),
        ("p.csv", 'prompt\n"a\nb\n"c"\n', ", row 2: a quote is unclosed"),
        ("p.tsv", 'prompt\n"Hi" she said\n', ", row 2: a quote is unclosed, or text follows it"),
        ("p.csv", "prompt,Prompt\na,b\n", ", row 1: 'prompt' appears twice"),
        ("p.csv", "prompt\na\nprompt\nb\n", ", row 3: the header appears again"),
        ("p.csv", "prompt,counterfactual\n ,b\n", ", row 2: 'prompt' is empty"),
        ("p.csv", 'prompt, counterfactual\na, "b, c"\n', ", row 2: a value and its header both start with"),
        ("p.csv", "a\nb\n", ": no column 'prompt'"),
        ("p.csv", "prompt\n\n", ": the file has no rows"),
        ("p.txt", " \n", ": the file has no rows"),
        ("p.txt", "Prompt\na\n", ", row 1: a header"),
        ("p.txt", "id\tprompt\n1\ta\n", ", row 1: a header"),
        ("p.txt", "café".encode("cp1252"), ": not UTF-8 text. Save it as UTF-8"),
        ("p.txt", "a".encode("utf-16"), ": not UTF-8 text. Save it as UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), ", row 1: a NUL character"),
        ("p.jsonl", '{"prompt": "a\\u0000"}', ", row 1: 'prompt' holds a NUL character"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": 7}', ", row 2: 'prompt' must be text"),
        ("p.jsonl", '{"prompt": "a", "counterfactual": ["b"]}', ", row 1: 'counterfactual' must be text"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', ", row 1: 'prompt' appears twice"),
        ("p.jsonl", '{"text": "a"}', ", row 1: 'prompt' is missing"),
        ("p.jsonl", '["a", "b"]', ", row 1: not an object"),
        ("p.json", '[\n{"prompt": "a"},\n\n{"prompt": " "}]', ", row 2: 'prompt' is empty"),
        ("p.json", '{"prompts": [{"clean": [[1, 2]]}]}', ", row 1: 'clean' must be text"),
        ("p.json", '[\n{"prompt": "a"},\n]', ", line 3: invalid JSON"),
        ("p.json", "[]", ": the file has no rows"),
        ("p.txt", "clean,corrupted\na,b\n", ", row 1: a header"),
        (
            "p.jsonl",
            '{"prompt": "a"}\n{"prompt": "b\\ud83d"}',
            r", row 2: 'prompt' holds '\ud83d' at character 2",
        ),
        (
            "p.jsonl",
            '{"prompt": "a"\n{}',
            ", row 2: invalid JSON at character 1, in the value that starts on line 1",
        ),
        ("p.jsonl", '{"prompt": "a",}', ", row 1: invalid JSON"),
        ("p.xlsx", "a", ": the file must be .txt, .csv, .tsv, .json or .jsonl"),
    ],
)
def test_a_refusal_names_file_row_and_cause(read, name, content, message):
    with pytest.raises(ValueError, match=re.escape(name + message)):
        read(name, content)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"p\.csv: no such file"):
        read_records(tmp_path / "p.csv", ["prompt"])
    with pytest.raises(ValueError, match="a folder"):
        read_records(tmp_path, ["prompt"])


def test_the_size_limit(tmp_path):
    with (tmp_path / "p.txt").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 100 MB"):
        read_records(tmp_path / "p.txt", ["prompt"])


def test_the_row_limit(read, monkeypatch):
    with pytest.raises(ValueError, match="limit of 1,000,000 rows"):
        read("p.txt", "a\n" * records.MAX_RECORDS + "a")
    monkeypatch.setattr(records, "MAX_RECORDS", 3)
    assert len(read("p.txt", "a\n" * 3)) == 3
    assert len(read("p.json", json.dumps([{"prompt": "a"}] * 3, indent=2))) == 3
    with pytest.raises(ValueError, match="limit of 3 rows"):
        read("p.json", json.dumps([{"prompt": "a"}] * 4))


def test_a_label_in_json_may_be_a_whole_number(read):
    (record,) = read("p.jsonl", '{"text": "a", "label": 0}', ["text", "label"], [])
    assert record.fields == {"text": "a", "label": "0"}
    with pytest.raises(ValueError, match="'label' must be text"):
        read("p.jsonl", '{"text": "a", "label": true}', ["text", "label"], [])


def test_a_title_that_is_another_tools_column_name_is_not_the_header(read):
    assert read("p.csv", "Clean\nprompt\na\n") == [Record("p.csv, row 3", {"prompt": "a"})]


def test_deep_nesting_is_refused_where_it_is(read):
    deep = '{"prompt": "]]", "x": ' + "[" * 100_000
    with pytest.raises(ValueError, match=r"p\.jsonl, row 2: the JSON is nested too deeply"):
        read("p.jsonl", '{"prompt": "a"}\n' + deep)
    with pytest.raises(ValueError, match=r"p\.json, line 3: the JSON is nested too deeply"):
        read("p.json", '[\n{"prompt": "' + "[" * 200 + '"},\n' + deep)


def test_a_surrogate_pair_is_a_character_and_a_huge_number_in_another_column_is_ignored(read):
    (record,) = read("p.jsonl", '{"prompt": "\\ud83d\\ude00", "id": ' + "9" * 5000 + "}")
    assert record.fields == {"prompt": "😀"}


def test_the_sample_has_60_distinct_prompts_with_counterfactuals():
    rows = read_records(Path(__file__).parents[2] / "data/samples/prompts.csv", ["prompt", "counterfactual"])
    assert len({row.fields["prompt"] for row in rows}) == len(rows) == 60
    assert all(row.fields["prompt"] != row.fields["counterfactual"] for row in rows)


def test_a_no_break_space_is_kept_with_a_warning(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("a b\nc\xa0d\ne\xa0f", encoding="utf-8")
    with pytest.warns(UserWarning, match="row 2: a no-break space") as caught:
        assert read_records(path, ["prompt"])[1].fields == {"prompt": "c\xa0d"}
    assert len(caught) == 1
