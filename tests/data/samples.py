"""Rows and helpers that the data tests share. All data here is model-written."""

from lorapass.chat.conversations import Conversation
from lorapass.data.options import DataOptions
from lorapass.data.rows import read_rows


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def call(name, arguments, **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def exchange(request, answer):
    return Conversation([user(request), assistant(answer)])


def rows_of(path, **options):
    return [row for _, row in read_rows(path, DataOptions(**options))]


USER, ASSISTANT, EXCHANGE = user("Q"), assistant("A"), exchange("Q", "A")
TOOL = {"type": "function", "function": {"name": "weather", "description": "Tells the weather."}}
