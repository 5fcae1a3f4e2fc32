import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorapass.data.options import DataOptions
from lorapass.data.readers import text_file
from lorapass.data.rows import check_rows, has_held_out_split
from lorapass.data.values import MAX_NESTING, MAX_ROW_CHARACTERS
from lorapass.errors import DataError
from tests.data.samples import USER, assistant, call, exchange, rows_of

RECORDS = [
    {"question": 'Say "é", please; now', "answer": "é,\n  and\ttab"},
    {"question": "Two?", "answer": "2"},
]
ROWS = [exchange(*record.values()) for record in RECORDS]
SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_table(records, separator=",", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), delimiter=separator, **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def as_arrow(records, writer=pyarrow.ipc.new_stream):
    file, table = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with writer(file, table.schema) as stream:
        stream.write_table(table)
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


LINES, TABLE = as_lines(RECORDS), as_table(RECORDS)
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
FILES = {
    "array.json": json.dumps(RECORDS),
    "indented.JSON": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": LINES,
    "lines.txt": LINES,
    "no-suffix": LINES,
    "objects.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS, "note": "x"}),
    "wrapped-indented.json": json.dumps({"rows": RECORDS}, indent=1),
    "any-key.json": json.dumps({"tags": ["a"], "test": RECORDS[:1], "questions": RECORDS}),
    "by-id.json": json.dumps(dict(zip("xy", RECORDS, strict=True)), indent=1),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "fenced.jsonl": f"```json\n{LINES}```\n",
    "fenced.json": f"// rows\n```\n{json.dumps(RECORDS)}\n```",
    "fenced-wrapper.json": f"```json\n{json.dumps({'data': RECORDS})}\n```\n",
    "own-tests.json": json.dumps({"test": [{"x": 1}], **RECORDS[0]}) + json.dumps(RECORDS[1]),
    "test-data.json": json.dumps({"train_data": RECORDS, "test_data": RECORDS[:1]}),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "gzip-in-disguise.jsonl": gzip.compress(LINES.encode()),
    "lines.jsonl.bz2": bz2.compress(LINES.encode(), 1),
    "lines.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "table.csv.xz": lzma.compress(TABLE.encode()),
    "marked.csv": TABLE.encode("utf-8-sig"),
    "semicolons.csv": "sep=;\n" + as_table(RECORDS, ";"),
    "bars.csv": as_table(RECORDS, "|", quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "table.tsv": as_table(RECORDS, "\t"),
    "excel.txt": as_table(RECORDS, "\t").encode("utf-16"),
    "titled.csv": "Questions, 2024\nText\n\n" + TABLE.replace("question", "QUESTION ") + ",\n \n",
    "joined.csv": as_table(RECORDS[:1]) + "\n" + as_table(RECORDS[1:]),
    "indexed.csv": as_table([{"": row, **record} for row, record in enumerate(RECORDS)]),
    "swapped.csv": as_table(RECORDS[:1])
    + "\ufeff"
    + as_table([dict(reversed(RECORDS[1].items()))]),
    "joined.json": json.dumps(RECORDS[:1]) + "\n" + json.dumps(RECORDS[1:]),
    "unended.jsonl": "".join(map(json.dumps, RECORDS)),
    "two-lists.json": json.dumps({"easy": RECORDS[:1], "hard": RECORDS[1:]}),
    "not-a-number.json": json.dumps([{**record, "input": float("nan")} for record in RECORDS]),
    "unpacked.jsonl.gz": LINES,
    **{
        f"joined.jsonl.{suffix}": b"".join(pack(as_lines([each]).encode()) for each in RECORDS)
        for suffix, pack in PACKERS.items()
    },
    "joined.arrow": as_arrow(RECORDS[:1]) + as_arrow(RECORDS[1:]),
    "rows.parquet": as_parquet(RECORDS),
    "rows.parquet.gz": gzip.compress(as_parquet(RECORDS)),
    "stream.arrow": as_arrow(RECORDS),
    "file.feather": as_arrow(RECORDS, pyarrow.ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(saved, name):
    assert rows_of(saved(name, FILES[name])) == ROWS


_TEXTS = st.text(st.sampled_from("ab ,;|\t\r\n\"'\\{}[]é😀"), max_size=12).map("x{}x".format)


@SEEDED
@given(st.lists(st.tuples(_TEXTS, _TEXTS), min_size=1, max_size=4), st.sampled_from(",;|\t"))
def test_any_text_survives_any_format(tmp_path_factory, pairs, separator):
    records = [{"prompt": request, "completion": answer} for request, answer in pairs]
    files = {"any.csv": as_table(records, separator), "any.json": json.dumps(records, indent=1)}
    for name, content in files.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(content.encode())
        try:
            assert rows_of(path) == [exchange(*pair) for pair in pairs]
        except DataError as error:  # Some tab-separated text is valid with and without quoting.
            assert separator == "\t" and "ambiguous" in str(error)


@pytest.mark.parametrize("size", [90, 91, 97])
def test_rows_do_not_depend_on_where_reads_end(saved, monkeypatch, size):
    monkeypatch.setattr(text_file, "_HEAD_CHARACTERS", size)
    many = RECORDS * 40
    files = {
        "a.json": json.dumps({"data": many}),
        "a.jsonl": as_lines(many),
        "a.csv": as_table(many),
    }
    for name, content in files.items():
        assert rows_of(saved(name, content)) == ROWS * 40


def test_tab_separated_text_may_have_bare_quotes(saved):
    path = saved("bare.tsv", 'question\tanswer\n"Hi" means?\t"Hello\nQ\t"A\nlast\trow\n')
    expected = [exchange('"Hi" means?', '"Hello'), exchange("Q", '"A'), exchange("last", "row")]
    assert rows_of(path) == expected


def test_bare_quotes_in_one_row_show_that_those_of_others_are_text(saved):
    path = saved("bare.tsv", 'question\tanswer\nMotto?\t"Onward"\nSize?\t40"')
    assert rows_of(path) == [exchange("Motto?", '"Onward"'), exchange("Size?", '40"')]


def test_a_joined_table_may_have_its_columns_in_another_order(saved):
    assert rows_of(saved("a.csv", "id,text\n1,x\ntext,id\ny,2\n")) == ["x", "y"]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_document_keeps_what_only_looks_like_syntax(saved, indent):
    texts = ['{"a": NaN}', "x NaN, ", ": NaN", "ends with {", "\U0001f600\ufeff"]
    records = [{"text": text, "note": float("nan")} for text in texts]
    assert rows_of(saved("a.json", json.dumps(records, indent=indent))) == texts


def test_a_quoted_cell_keeps_its_bytes_and_another_loses_its_padding(saved):
    path = saved("cells.csv", 'question,answer\r\n  Q ,"  a "\r\n"b\r\nc\r","\ufeffd"\r\n')
    assert rows_of(path) == [exchange("Q", "  a "), exchange("b\r\nc\r", "\ufeffd")]


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_damaged_or_cut_later_stream_is_refused(saved, suffix):
    whole = PACKERS[suffix](LINES.encode())
    for later in (b"?" + whole[1:], whole[:3], whole[:-5], whole[:5] + bytes(9) + whole[14:]):
        with pytest.raises(DataError, match="damaged or cut short"):
            check_rows(saved(f"rows.jsonl.{suffix}", whole + later))


@pytest.mark.parametrize("keys", [("train", "test"), ("test", "train"), ("test", "data")])
def test_one_json_file_may_hold_the_training_rows_and_those_held_out(saved, monkeypatch, keys):
    for module in ("values", "readers.json_files"):  # Each split is longer than a row may be.
        monkeypatch.setattr(f"lorapass.data.{module}.MAX_ROW_CHARACTERS", 200)
    splits = {key: [RECORDS[key == "test"]] * 9 for key in keys}
    path = saved("both.json", json.dumps(splits, indent=1))
    assert (rows_of(path), rows_of(path, held_out=True)) == (ROWS[:1] * 9, ROWS[1:] * 9)
    assert rows_of(path, held_out=True, eval_split="train") == ROWS[:1] * 9
    assert has_held_out_split(path, DataOptions())
    assert not has_held_out_split(saved("one.json", json.dumps(RECORDS)), DataOptions())


def test_a_table_of_one_column_needs_no_quotes(saved):
    path = saved("one.csv", 'text\nHello, you\n"Two,\nlines"\n')
    assert rows_of(path) == ["Hello, you", "Two,\nlines"]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_lone_conversation_is_not_taken_for_a_list_of_rows(saved, indent):
    record = {"conversation": [{"human": "Q", "assistant": "A"}] * 2}
    (row,) = rows_of(saved("one.json", json.dumps(record, indent=indent)))
    assert len(row.messages) == 4


def test_a_legacy_encoding_is_named_and_never_guessed(saved):
    path = saved("old.csv", TABLE.encode("cp1252"))
    with pytest.raises(DataError, match=r"row 2.*--encoding cp1252"):
        check_rows(path)
    assert rows_of(path, encoding="cp1252") == ROWS
    with pytest.raises(DataError, match=r"row 2.*not valid cp932"):
        rows_of(path, encoding="cp932")


def test_parquet_does_not_lend_one_call_the_arguments_of_another(saved):
    calls = [call("f", {"a": 1}), call("g", {"b": "x"})]
    rows = [{"messages": [USER, assistant("", tool_calls=[each])]} for each in calls]
    read = rows_of(saved("calls.parquet", as_parquet(rows)))
    assert [row.messages for row in read] == [row["messages"] for row in rows]


@pytest.mark.parametrize(
    ("content", "unit", "rows"),
    [
        ("[1] a\nb\n\nc\n", None, ["[1] a", "b", "c"]),
        ("a\n b\n\nc\r\n \r\n\r\nd", None, ["a\n b", "c", "d"]),
        ("a\nb\n\nc\n", "paragraph", ["a\nb", "c"]),
        ('\n{"a": 1}\n\nb\n', "file", ['{"a": 1}\n\nb']),
    ],
)
def test_plain_text_is_split_as_the_notice_or_the_flag_says(saved, caplog, content, unit, rows):
    assert rows_of(saved("book.txt", content), text_rows=unit) == rows
    assert ("one row for each" in caplog.text) == (unit is None)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


GOOD = {"text": "fine", "extra": None}
LONG = {"text": "x" * (MAX_ROW_CHARACTERS + 1)}
DEEP = {"text": "a", "extra": nested(MAX_NESTING)}
BROKEN = {
    "cut.json": (lambda: json.dumps([GOOD, GOOD])[:-4], "row 2.*not valid JSON"),
    "open.json": (lambda: json.dumps([GOOD])[:-1], "row 2.*Incomplete JSON"),
    "comma.json": (
        lambda: '[{"text": "a"}\n{"text": "b"}]',
        r"row 2 \(line 2\).*Unexpected symbol '{'",
    ),
    "number.json": (lambda: json.dumps([GOOD, 7], indent=1), r"row 2 \(line 6\).*a number"),
    "first.jsonl": (lambda: '{"text": "a"\n' + LINES, r"row 1 \(line 1\).*not valid JSON"),
    "beside.json": (lambda: json.dumps({"data": RECORDS, "text": "a"}), "ambiguous"),
    "split.json": (lambda: json.dumps({"test": RECORDS}), "split 'test'.*--eval-data"),
    "unclear.json": (lambda: json.dumps({"val_set": RECORDS, "set": RECORDS}), "is held out"),
    "lists.jsonl": (lambda: as_lines([COLUMNS] * 2), "row 1.*it is a list"),
    "twice.json": (lambda: '[{"text": "a"}, {"text": "a", "text": "b"}]', "row 2.*twice"),
    "half.json": (lambda: '[{"text": "a"}, {"text": "\\ud83d\\u0041"}]', "row 2.*surrogate"),
    "last-comma.json": (lambda: '[\n{"text": "a"},\n]', "in line 3.*a comma before"),
    "endless.json": (lambda: '[{"text": "' + "x" * 3 * MAX_ROW_CHARACTERS, "row 1.*longer"),
    "none.json": (lambda: "[ ]", "empty"),
    "long.json": (lambda: json.dumps([GOOD, LONG]), "row 2.*longer than the limit"),
    "deep.json": (lambda: json.dumps([GOOD, DEEP]), "row 2.*nested deeper"),
    "abyss.json": (lambda: "[" * 500_000, "row 1.*nested deeper"),
    "abyss.jsonl": (lambda: '{"data":' * 100_000, "row 1.*nested deeper"),
    "abyss.csv": (lambda: "messages\n" + "[" * 100_000, "row 2.*nested deeper"),
    "wide.csv": (lambda: TABLE + "a,b,c\n", r"row 4 \(line 5\).*3 cells"),
    "narrow.csv": (lambda: TABLE + "a\n", "row 4.*1 cell,"),
    "quote.csv": (lambda: TABLE + 'a,"b\nc,d\n', "row 4.*quote is left open"),
    "long.csv": (lambda: 'text\n"' + ("x" * 999 + "\n") * 2001, "row 2.*longer than the limit"),
    "headless.csv": (lambda: "Hi,Hello\nBye,Farewell\n", "needs a header row"),
    "header.csv": (lambda: "question,answer\n", "empty"),
    "long.txt": (lambda: "a\n\nb\n\n" + ("x" * 999 + "\n") * 2001, "row 3.*longer than the limit"),
    "blank.txt": (lambda: " \n\n", "empty"),
    "long.parquet": (lambda: as_parquet([GOOD, LONG]), "row 2.*longer than the limit"),
    "deep.parquet": (lambda: as_parquet([GOOD, DEEP]), "row 2.*nested deeper"),
    "cut.parquet": (lambda: as_parquet(RECORDS)[:-9], "damaged"),
    "cut.arrow": (lambda: as_arrow(RECORDS)[:-30], "damaged"),
    "cut.jsonl.gz": (lambda: gzip.compress(LINES.encode())[:-9], "cut short"),
    "unfinished.arrow": (lambda: as_arrow(RECORDS)[:-8], "never finished"),
    "joined.parquet": (lambda: as_parquet(RECORDS) * 2, "joined"),
    "joined.feather": (lambda: as_arrow(RECORDS, pyarrow.ipc.new_file) * 2, "joined"),
    "unlike.csv": (lambda: TABLE + "prompt,completion\nQ,A\n", "row 4.*another file's header"),
    "wider.csv": (lambda: "id,text\n1,x\ntext,id,n\ny,2,3\n", "row 3.*another file's header"),
    "unfinished.csv": (lambda: TABLE + "Q,A" + "\0" * 99, "row 4.*never finished"),
    "swallowed.tsv": (lambda: 'q\ta\n1\t"To be\n2\tb\n3\t40"\n', "row 2.*ambiguous"),
    "ragged.tsv": (lambda: 'q\ta\n1\t"To be\n2\tb\t\n3\t40"\n4\t""\n', "row 2.*ambiguous"),
    "pointer.parquet": (lambda: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "sheet.xlsx": (lambda: b"PK\x03\x04", "save it as CSV"),
    "rows.yaml": (lambda: "- question: Q\n  answer: A\n", "unclear.*--text-rows"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_row_and_cause(saved, name):
    content, cause = BROKEN[name]
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        check_rows(saved(name, content()))


@pytest.mark.parametrize(
    ("name", "write"),
    [("big.json", lambda rows: json.dumps({"data": rows})), ("big.csv", as_table)],
)
def test_a_large_file_is_streamed(saved, name, write):
    path = saved(name, write([{"text": "x" * 50_000}] * 800))
    tracemalloc.start()
    try:
        check_rows(path)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
