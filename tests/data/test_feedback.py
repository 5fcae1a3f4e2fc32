"""Pairs, labelled answers and bare prompts, from their layouts to their tokens."""

import gzip
import json
import os
import sys
import threading

import pytest
import transformers

from lorapass.chat.conversations import Continuation, Conversation
from lorapass.data.examples import load_examples
from lorapass.data.options import DataOptions
from lorapass.data.prompts import load_prompts
from lorapass.data.row_kinds import LabelledAnswer, Pair, RowKind
from lorapass.data.rows import kind_of
from lorapass.errors import DataError
from tests.data.samples import ASSISTANT, EXCHANGE, USER, assistant, exchange, rows_of, system, user
from tests.support.checkpoints import END, tiny_tokenizer, write_rows

PAIRS, LABELLED, PROMPTS = RowKind.PAIRS, RowKind.LABELLED, RowKind.PROMPTS
WORSE = assistant("B")
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
ASKED = [{"from": "human", "value": "Q"}]
EARLIER = [user("Hi"), assistant("Hello")]
CONTEXT = [user("Hi"), assistant("Hello", is_context=True)]


def said(text):
    return {"from": "gpt", "value": text}


@pytest.fixture
def file(tmp_path):
    return lambda *records, name="rows.jsonl": write_rows(tmp_path / name, records)


@pytest.fixture
def load(file):
    def load(kind, *records, max_length=None, **more):
        loader = load_prompts if kind is PROMPTS else load_examples
        config, options = transformers.LlamaConfig(), DataOptions(kind=kind)
        return loader(file(*records), tiny_tokenizer(), config, max_length, options, **more)

    return load


def trained_texts(examples):
    rows = map(examples.__getitem__, range(len(examples)))
    return [tiny_tokenizer().decode(ids[is_label]) for ids, is_label in rows]


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"Question": "Q", "Chosen": "A", "Rejected": "B", "system": ""},
        {"instruction": "Q", "input": "", "chosen_response": "A", "rejected_response": "B"},
        {"prompt": [USER], "chosen": [ASSISTANT], "rejected": [WORSE]},
        {"prompt": "Q", "chosen": [ASSISTANT], "rejected": json.dumps([WORSE])},
        {"chosen": [USER, ASSISTANT], "rejected": [USER, WORSE]},
        {
            "prompt": "Q",
            "chosen": [USER, ASSISTANT],
            "rejected": [USER, WORSE],
            "messages": [USER, ASSISTANT],
        },
        {"messages": [USER, ASSISTANT], "chosen": "A", "rejected": "B"},
        {"conversations": ASKED, "chosen": said("A"), "rejected": said("B")},
        {"chosen": [*ASKED, said("A")], "rejected": [*ASKED, said("B")]},
        {
            "input": {"messages": [USER]},
            "preferred_output": [ASSISTANT],
            "non_preferred_output": [WORSE],
        },
    ],
)
def test_each_layout_of_a_pair_is_detected_and_gives_the_same(file, record):
    assert kind_of(file(record), DataOptions()) is PAIRS
    assert rows_of(file(record), kind=PAIRS) == [Pair(EXCHANGE, exchange("Q", "B"))]
    assert [row.request for row in rows_of(file(record), kind=PROMPTS)] == [Conversation([USER])]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [*EARLIER, USER], "chosen": "A", "rejected": "B"},
        {"chosen": [*EARLIER, USER, ASSISTANT], "rejected": [*EARLIER, USER, WORSE]},
        {"instruction": "Q", "history": [["Hi", "Hello"]], "chosen": "A", "rejected": "B"},
    ],
)
def test_the_answers_that_a_pair_shares_are_its_prompt(load, record):
    assert trained_texts(load(PAIRS, record)) == [f"A{END}", f"B{END}"]


def test_two_texts_are_trained_from_the_token_where_they_part(file, load):
    record = {"chosen": "What is it? It is Paris.", "rejected": "What is it? It is Par"}
    prompt = record["rejected"]
    assert rows_of(file(record), kind=PAIRS) == [
        Pair(Continuation(prompt, "is."), Continuation(prompt, ""))
    ]
    examples = load(PAIRS, record)
    assert trained_texts(examples) == [f" Paris.{END}", f" Par{END}"]
    assert tiny_tokenizer().decode(examples[0][0]) == record["chosen"] + END


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Q", "chosen": "A"}, "'rejected' is missing"),
        (PAIR | {"chosen": None}, "'chosen' is empty"),
        (PAIR | {"rejected": " "}, "'rejected' is empty"),
        (PAIR | {"rejected": []}, "'rejected' is empty"),
        (PAIR | {"rejected": [assistant("")]}, "'rejected' has no answer"),
        ({"chosen": [USER, ASSISTANT], "rejected": [USER]}, "'rejected' has no answer"),
        ({"chosen": [USER, ASSISTANT], "rejected": [user("Other"), WORSE]}, "it has no prompt"),
        ({"chosen": "It is A", "rejected": "It is B"}, "'prompt' is missing"),
    ],
)
def test_a_broken_pair_is_named_with_its_row(file, record, cause):
    with pytest.raises(DataError, match=f"row 2 .line 2.: {cause}"):
        rows_of(file(PAIR, record), kind=PAIRS)
    assert len(rows_of(file(PAIR, record), kind=PAIRS, skip_broken_rows=True)) == 1


def test_a_pair_stays_or_goes_as_a_whole(load):
    long = PAIR | {"prompt": "x" * 30}
    pairs = PAIR | {"rejected": "B" * 30}, long, PAIR | {"rejected": "A"}, PAIR
    examples = load(PAIRS, *pairs, max_length=20)
    assert (examples.count, len(examples), examples.rows_of([1])) == (2, 4, [2, 3])
    assert (examples.truncated_rows, examples.overlong_rows, examples.unusable_rows) == (1, 1, 1)
    held_out = load(PAIRS, PAIR, PAIR | {"rejected": "C"}, unlike=examples)
    assert trained_texts(held_out) == [f"A{END}", f"C{END}"]


@pytest.mark.parametrize(
    ("record", "earlier"),
    [
        ({"prompt": "Q", "completion": "A", "label": False}, []),
        ({"prompt": [*EARLIER, USER], "completion": [ASSISTANT], "label": "FALSE"}, CONTEXT),
        ({"messages": [*EARLIER, USER, ASSISTANT], "label": 0}, CONTEXT),
        ({"conversations": [*ASKED, said("A")], "kto_tag": False}, []),
        ({"prompt": "Q", "completion": "A", "is_correct": "No"}, []),
    ],
)
def test_a_label_is_that_of_the_last_answer(file, record, earlier):
    path = file({"question": "Q", "answer": "A", "label": True}, record)
    assert kind_of(path, DataOptions()) is LABELLED
    assert rows_of(path, kind=LABELLED) == [
        LabelledAnswer(EXCHANGE, True),
        LabelledAnswer(Conversation([*earlier, USER, ASSISTANT]), False),
    ]


def test_labels_follow_their_rows_and_count_as_data(load):
    rows = [{"prompt": "Q", "completion": text, "label": text == "C"} for text in ("A", "", "C")]
    examples = load(LABELLED, *rows)
    assert examples.desirable.tolist() == [False, True]
    assert load(LABELLED, rows[0] | {"label": 1}, *rows[1:]).fingerprint != examples.fingerprint
    assert load(LABELLED, PAIR).desirable.tolist() == [True, False]
    for label, cause in [(2, "it is 2"), (None, "it is null")]:
        with pytest.raises(
            DataError, match=f"row 2 .line 2.: 'label' must be true or false, but {cause}"
        ):
            load(LABELLED, rows[0], rows[0] | {"label": label})


@pytest.mark.parametrize(
    "record",
    [
        "Q",
        {"prompt": "Q"},
        {"prompt": [USER], "solution": "4"},
        {"text": "Q", "user": "jane"},
        {"question": "Q", "answer": None},
        {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
        {"messages": [system(""), USER, ASSISTANT], "label": False},
        {"conversations": ASKED},
        [USER],
    ],
)
def test_any_layout_gives_its_prompt(file, record):
    rows = rows_of(file(record, record), kind=PROMPTS)
    assert [(row.request, row.text) for row in rows] == [(Conversation([USER]), "Q")] * 2


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": " "}, "the prompt is empty"),
        ({"messages": [system("S")]}, "the prompt is empty"),
        ({"instruction": None, "input": "I"}, "'instruction' must be a string"),
        ({"answer": "A"}, "'instruction' is missing"),
    ],
)
def test_a_broken_prompt_is_named_with_its_row(file, record, cause):
    with pytest.raises(DataError, match=f"row 2 .line 2.: {cause}"):
        rows_of(file({"instruction": "Q", "input": "I"}, record), kind=PROMPTS)


def test_prompts_keep_their_fields_and_their_system_prompt(load):
    rows = [{"system": "S", "prompt": "Q", "Sum": 4}, {"system": "S", "prompt": "R", "other": 1}]
    prompts = load(PROMPTS, *rows)
    assert (prompts.columns, prompts.system_prompt) == (["system", "prompt", "Sum", "other"], "S")
    assert load(PROMPTS, rows[0] | {"Sum": 5}, rows[1]).fingerprint != prompts.fingerprint
    assert load(PROMPTS, *rows, {"prompt": "Q"}).system_prompt is None


@pytest.mark.parametrize(
    ("records", "options", "kind"),
    [
        ([{"prompt": "Q", "chosen": "A"}, PAIR], {}, PAIRS),
        ([{"prompt": "Q", "chosen": "A", "rejcted": "B"}], {}, PAIRS),
        ([PAIR | {"rejected": None, "messages": [USER, ASSISTANT]}, PAIR], {}, PAIRS),
        ([{"prompt": "Q", "response": "A", "rejected_response": "B"}], {}, RowKind.ANSWERS),
        ([{"ask": "Q", "good": "A", "bad": "B"}], {"chosen_column": "good"}, PAIRS),
        ([PAIR], {"completion_column": "chosen"}, RowKind.ANSWERS),
        (
            [{"question": "Q", "answer": "A", "chosen": "TRUE", "rejected": ""}],
            {},
            RowKind.ANSWERS,
        ),
        ([{"question": "Q", "answer": "A", "label": True}], {}, RowKind.ANSWERS),
        (
            [{"question": "Q", "answer": "A", "choices": ["x", "y"], "label": 0}],
            {},
            RowKind.ANSWERS,
        ),
        ([{"text": "T", "label": 0}], {}, RowKind.ANSWERS),
        ([{"question": "Q"}, {"question": "Q", "answer": "A"}], {}, RowKind.ANSWERS),
        ([{"question": "Q", "id": 1}, {"messages": [USER]}], {}, PROMPTS),
    ],
)
def test_the_kind_follows_the_first_whole_row_and_the_flags(file, records, options, kind):
    assert kind_of(file(*records), DataOptions(**options)) is kind


@pytest.mark.skipif(sys.platform == "win32", reason="it has no named pipes")
@pytest.mark.parametrize(("count", "packed"), [(1, bytes), (1, gzip.compress), (30, bytes)])
def test_a_pipe_shows_its_kind_and_loses_no_row(file, tmp_path, count, packed):
    path = file(*(PAIR | {"prompt": f"{row}" * 50_000} for row in range(count)))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[packed(path.read_bytes())], daemon=True).start()
    assert kind_of(pipe, DataOptions()) is PAIRS
    assert rows_of(pipe, kind=PAIRS) == rows_of(path, kind=PAIRS)
