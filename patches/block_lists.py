"""Read the list of blocks that a user types."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ..ops.validation import is_whole

MAX_TEXT_LENGTH = 2000
DASHES = str.maketrans(dict.fromkeys("\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}", "-"))
EXAMPLE = "write block numbers and ranges, such as 0-2, 5, -1"


def parse_block_ranges(name: str, text: Any) -> list[tuple[int, int]]:
    """The inclusive ranges in a text such as `0-2, 5, -1`. Python code may give numbers instead."""
    if not isinstance(text, str):
        numbers = list(text) if isinstance(text, Iterable) else [text]
        if not all(map(is_whole, numbers)):
            raise TypeError(f"{name} must be block numbers, or a text such as '0-2, 5, -1'; got {text!r}")
        return [(int(number), int(number)) for number in numbers]
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"{name} is longer than {MAX_TEXT_LENGTH} characters")
    text = unicodedata.normalize("NFKC", text).translate(DASHES).strip().strip("[]()")
    ranges = []
    for part in re.split(r"[,;\r\n\N{IDEOGRAPHIC COMMA}]", text):
        if unclear := re.search(r"(\d+)\s+-(\d+)", part):
            first, last = unclear.groups()
            raise ValueError(
                f"{name}: {unclear[0]!r} is ambiguous; write {first}-{last} for a range "
                f"or {first}, -{last} for two blocks"
            )
        for item in re.sub(r"\s*(-|\.\.)\s*", r"\1", part).split():
            match = re.fullmatch(r"(-?\d+)(?:(?:-|\.\.)(-?\d+))?", item)
            if match is None:
                raise ValueError(f"{name}: cannot read {item!r}; {EXAMPLE}")
            ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


def resolve_blocks(name: str, ranges: list[tuple[int, int]], count: int) -> frozenset[int]:
    """The blocks that `ranges` name in a model of `count` blocks. Negative numbers count from the end."""
    blocks: set[int] = set()
    for first, last in ranges:
        if count == 0:
            raise ValueError(f"{name}: this model does not number its blocks; leave it empty")
        for number in (first, last):
            if not -count <= number < count:
                raise ValueError(f"{name}: there is no block {number}; this model has blocks 0 to {count - 1}")
        if first % count > last % count:
            raise ValueError(f"{name}: the range from {first} to {last} runs backwards")
        blocks.update(range(first % count, last % count + 1))
    return frozenset(blocks)
