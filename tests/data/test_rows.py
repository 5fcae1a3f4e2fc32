import json
import os
import threading
import tracemalloc

import pytest

from lorapass.data.jsonl import MAX_NESTING, MAX_ROW_CHARACTERS
from lorapass.data.rows import MAX_MESSAGES, check_rows, read_rows
from lorapass.errors import DataError
from tests.checkpoints import write_rows

USER = {"role": "user", "content": "Q"}
ASSISTANT = {"role": "assistant", "content": "A"}
GOOD = b'{"text": "fine"}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"


def test_each_layout_is_read(path):
    records = [
        {"messages": [USER, ASSISTANT], "id": 7},
        {"question": "Q", "answer": "A", "text": "a rendering of the same"},
        {"prompt": "Q", "completion": "A", "messages": None},
        {"text": "T"},
    ]
    rows = [row for _, row in read_rows(write_rows(path, records))]
    assert rows == [[USER, ASSISTANT]] * 3 + ["T"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends_give_the_same_rows(path, encoding, newline):
    text = "é\u2028\u0085\u010a 😀"
    lines = [json.dumps({"text": text}, ensure_ascii=False), "", " \t", '\ufeff{"text": "b"}']
    path.write_bytes(newline.join(lines).encode(encoding))
    assert list(read_rows(path)) == [(1, text), (4, "b")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "Extra data"),
        (b"[", "begins a JSON array"),
        (b"```json", "Markdown fence"),
        (b'{"text": "a"},', "trailing comma"),
        (b'{"text": "a", }', "trailing comma"),
        ({"question": "", "answer": "A"}, "'question' is empty"),
        (b'[{"text": "a"}]', "is a list"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "a", "text": "b"}', "twice"),
        (b'{"text": "a", "id": ' + b"9" * 5000 + b"}", "digits"),
        ({"text": " "}, "'text' is empty"),
        ({"question": "Q"}, "'answer' is missing"),
        ({"question": "Q", "answer": 72}, "'answer' must be a string, but it is a number"),
        ({"question": "Q", "answer": None}, "it is null"),
        ({"prompt": "Q", "completion": "\n"}, "'completion' is empty"),
        ({"Mesages": []}, "Did you mean 'messages'"),
        ({"messages": "hi"}, "must be a list"),
        ({"messages": [USER]}, "no assistant message"),
        ({"messages": [USER, "A"]}, "message 2: it must be an object"),
        ({"messages": [{"role": "Asistant", "content": "A"}]}, "Did you mean 'assistant'"),
        ({"messages": [USER, {**ASSISTANT, "content": ""}]}, "message 2: 'content' is empty"),
        ({"messages": [USER, {**ASSISTANT, "tool_calls": [{}]}]}, "tool calls are not"),
        ({"messages": [USER, ASSISTANT], "tools": [{}]}, "tools are not"),
        ({"messages": [USER, {**ASSISTANT, "weight": 0}]}, "'weight'"),
        ({"messages": [ASSISTANT] * (MAX_MESSAGES + 1)}, "limit of 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_with_its_cause(path, row, cause):
    row = row if isinstance(row, bytes) else json.dumps(row).encode()
    path.write_bytes(GOOD + b"\n" + row + b"\n" + GOOD)
    with pytest.raises(DataError, match=rf"rows\.jsonl, row 3\b.*{cause}"):
        check_rows(path)


def test_a_lost_answer_does_not_turn_the_row_into_text(path):
    rows = [{"question": "Q", "answer": "A", "text": "T"}, {"question": "Q", "text": "T"}]
    with pytest.raises(DataError, match=r"row 2.*'answer' is missing"):
        check_rows(write_rows(path, rows))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n\n", "empty"),
        (GOOD.decode().encode("utf-16")[:-1], "cut short"),
    ],
)
def test_a_file_without_rows_is_refused(path, content, cause):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(DataError, match=rf"rows\.jsonl.*{cause}"):
        check_rows(path)


def test_the_nesting_limit_is_exact_and_ignores_strings(path):
    def write(depth):
        text = json.dumps('\\"' + "[{" * 100)
        path.write_text(f'{{"text": {text}, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')

    write(MAX_NESTING)
    check_rows(path)
    for depth in (MAX_NESTING + 1, 200_000):
        write(depth)
        with pytest.raises(DataError, match=r"row 1.*nested deeper"):
            check_rows(path)


def test_the_size_limit_is_exact(path):
    longest = "x" * (MAX_ROW_CHARACTERS - len('{"text": ""}'))
    with pytest.raises(DataError, match=r"row 2.*longer than the limit"):
        check_rows(write_rows(path, [{"text": longest}, {"text": longest + "x"}]))


def test_a_huge_line_is_not_read_into_memory(path):
    with path.open("wb") as file:
        file.truncate(100 * MAX_ROW_CHARACTERS)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="longer than the limit"):
            check_rows(path)
        assert tracemalloc.get_traced_memory()[1] < 10 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


def test_checking_does_not_use_up_a_pipe(path):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[GOOD], daemon=True).start()
    check_rows(path)
    assert list(read_rows(path)) == [(1, "fine")]
