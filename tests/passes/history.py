"""The graphs of one compilation as one text: the traced graph, then what each pass changed.

A pass that changes nothing is left out, so that a new one leaves the text as it is.
Values are renamed, so that the text depends on the graphs alone: not on the order in which a pass
creates nodes, nor on whether it edits a node or replaces it.
"""

import difflib
import itertools
import re
from collections import Counter

_DEFINITION = re.compile(r"\s*%(?P<name>\w+)(?:: (?P<type>.*?))? = (?P<op>\w+)")
_VALUE, _SYMBOL = re.compile(r"%(\w+)"), re.compile(r"\b[su]\d+\b")
_PRODUCT = re.compile(r"\bs\d+(\*s\d+)+")
_PATH_NOISE = re.compile(r"(?<=%l)ayers_|(?<=\d_)(attention|mlp)_(?!mask)|weight_(?=[a-z])")
_LAST_SIZE = re.compile(r"\b(\d+)\]")


def format_history(graphs):
    """`graphs` has the text of the graph after each pass, by the pass's name."""
    sections, before = [], None
    for name, after in zip(graphs, _renamed(graphs.values()), strict=True):
        if before is None:
            lines = after
        else:
            changes = itertools.islice(difflib.unified_diff(before, after, n=0), 2, None)
            lines = ["@" if line.startswith("@@") else line for line in changes]
        if lines:
            sections.append("\n".join([f"=== {name}", *lines]))
        before = after
    return "\n\n".join([*sections, "\n".join(["=== result", *before])]) + "\n"


def _renamed(texts):
    """The lines of each text. A value is named after its op, and keeps that name while it lives."""
    counts, symbols = Counter(), {}
    old_keys, old_names = [], []
    for text in texts:
        text = _SYMBOL.sub(lambda s: symbols.setdefault(s[0], f"s{len(symbols)}"), text)
        text = _PRODUCT.sub(lambda product: "*".join(sorted(product[0].split("*"))), text)
        definitions = [_DEFINITION.match(line) for line in text.splitlines()]
        keys = [
            each and (each["op"], *_LAST_SIZE.findall(each["type"] or "")) for each in definitions
        ]
        blocks = difflib.SequenceMatcher(None, old_keys, keys, autojunk=False).get_matching_blocks()
        kept = {new + n: old_names[old + n] for old, new, size in blocks for n in range(size)}
        lines, names, scope = [], [], {}
        for index, (line, found) in enumerate(zip(text.splitlines(), definitions, strict=True)):
            name = found and (kept.get(index) or f"{found['op']}_{counts[found['op']]}")
            if found:
                counts[found["op"]] += index not in kept
                scope[found["name"]] = name
            names.append(name)
            lines.append(_with_names(line, scope))
        yield lines
        old_keys, old_names = keys, names


def _with_names(line, names):
    return _VALUE.sub(
        lambda value: f"%{names.get(value[1]) or _PATH_NOISE.sub('', value[0])[1:]}", line
    )
