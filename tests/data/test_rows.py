import gc
import json
import os
import threading
import tracemalloc

import pytest

from lorapass.data.layouts.messages import MAX_MESSAGES
from lorapass.data.locations import Tally
from lorapass.data.options import DataOptions
from lorapass.data.rows import check_rows, read_rows
from lorapass.data.values import MAX_NESTING, MAX_ROW_CHARACTERS
from lorapass.errors import DataError
from tests.data.samples import ASSISTANT, EXCHANGE, USER, rows_of
from tests.support.checkpoints import write_rows

GOOD = b'{"text": "fine"}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"


def test_a_file_may_mix_layouts(path):
    records = [
        {"messages": [USER, ASSISTANT], "id": 7},
        {"question": "Q", "answer": "A", "text": "a rendering of the same"},
        {"prompt": "Q", "completion": "A", "messages": None},
        {"text": "T"},
    ]
    assert rows_of(write_rows(path, records)) == [EXCHANGE] * 3 + ["T"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends_give_the_same_rows(path, encoding, newline):
    text = "é\u2028\u0085\u010a 😀"
    lines = [json.dumps({"text": text}, ensure_ascii=False), "", " \t", '\ufeff{"text": "b"}']
    path.write_bytes(newline.join(lines).encode(encoding))
    assert [(location.row, row) for location, row in read_rows(path)] == [(1, text), (4, "b")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b"[", "not valid JSON"),
        (b"```json", "not valid JSON.*```json"),
        (b'{"text": "a"},', "not valid JSON.*',"),
        (b'{"text": "a", }', "not valid JSON"),
        (b'["a"]', "is a list"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "a", "text": "b"}', "twice"),
        (b'{"text": "a", "id": ' + b"9" * 5000 + b"}", "digits"),
        ({"question": "Q"}, "'answer' is missing"),
        ({"text": 72}, "'text' must be a string, but it is a number"),
        ({"question": "Q", "answer": None}, "it is null"),
        ({"Mesages": []}, "Did you mean 'messages'"),
        ({"messages": "hi"}, "must be a list"),
        ({"messages": [USER, "A"]}, "message 2: it must be an object"),
        ({"messages": [{"role": "Asistant", "content": "A"}]}, "Did you mean 'assistant'"),
        ({"messages": [USER, {**ASSISTANT, "tool_calls": [{}]}]}, "'name' must be a string"),
        ({"messages": [USER, {**ASSISTANT, "weight": 0.5}]}, "0 or 1"),
        (
            {"messages": [{**USER, "content": [{"type": "video_url"}]}]},
            "'video_url', but only text",
        ),
        ({"messages": [USER, {"role": "assistant"}]}, "'content' is missing"),
        ({"messages": [USER, ASSISTANT], "tools": [1]}, "'tools' must hold objects"),
        ({"Text": "a", "text": "b"}, "twice"),
        ({"messages": [USER, ASSISTANT], "chat_template_kwargs": {"a": "\ud83d"}}, "surrogate"),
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
    path.write_bytes(b'{"text": "' + b"x" * 20 * MAX_ROW_CHARACTERS)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="longer than the limit"):
            check_rows(path)
        assert tracemalloc.get_traced_memory()[1] < 10 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_json_array_that_breaks_off_prints_no_traceback(path):
    path.write_bytes(b'[\n{"text": "a"},\n{"text": "\xe9"}\n]')
    with pytest.raises(DataError, match=r"row 2 .* not valid UTF-8"):
        check_rows(path)
    gc.collect()


def test_checking_does_not_use_up_a_pipe(path):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[GOOD], daemon=True).start()
    check_rows(path)
    assert rows_of(path) == ["fine"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "", "answer": "A"}, "the request is empty"),
        ({"prompt": "Q", "completion": "\n"}, "the answer is empty"),
        ({"text": " "}, "the text is empty"),
        ({"messages": [USER]}, "no assistant message"),
        ({"messages": [USER, {**ASSISTANT, "weight": 0}]}, "no assistant message is marked"),
    ],
)
def test_a_row_with_nothing_to_train_is_counted_and_alone_is_refused(path, row, cause, caplog):
    tally = Tally()
    write_rows(path, [{"text": "fine"}, row, row])
    assert len(list(read_rows(path, tally=tally))) == 1
    tally.report()
    assert f"2 rows skipped: {cause}" in caplog.text
    assert "row 2 (line 2)" in caplog.text
    with pytest.raises(DataError, match=f"no row to train on.*row 1.*{cause}"):
        check_rows(write_rows(path, [row]))


def test_broken_rows_are_skipped_only_when_asked(path):
    write_rows(path, [{"question": "Q", "answer": answer} for answer in ("A", None, "A")])
    with pytest.raises(DataError, match="row 2"):
        check_rows(path)
    tally = Tally()
    assert len(list(read_rows(path, DataOptions(skip_broken_rows=True), tally))) == 2
    assert tally.skipped == 1
