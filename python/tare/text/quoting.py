"""Keeps track, through a chat template, of message text that spells a control token.

A mark is put after the first character of each such spelling, and found again in the rendered text.
It is a long random number, which no message contains and which `tojson`, `upper` and `trim` keep.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

from tare.errors import TareError

MAX_DEPTH = 64

_MARK = str(10**29 + secrets.randbelow(10**29))


class Quoter:
    def __init__(self, control_tokens: Collection[str]) -> None:
        self._tokens = frozenset(control_tokens)
        self._lengths = sorted({len(token) for token in self._tokens})
        self._beginnings = {token[:end] for token in self._tokens for end in range(1, len(token))}
        # Two characters rule out nearly every position, however many tokens a model reserves.
        heads = "|".join(sorted({re.escape(token[:2]) for token in self._tokens}))
        self._candidates = re.compile(f"(?={heads})" if heads else "(?!)")

    def quote(self, value: Any, depth: int = 0) -> Any:
        """A copy of a JSON value with all of its strings marked."""
        if depth > MAX_DEPTH:
            raise TareError(f"a message or tool is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, str):
            return self._quote_text(str.__str__(value))
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, Mapping):
            return {
                self.quote(key, depth + 1): self.quote(item, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.quote(item, depth + 1) for item in value]
        raise TareError(f"messages and tools hold JSON values only, found {type(value).__name__}")

    def _quote_text(self, text: str) -> str:
        starts = {
            start
            for start in map(re.Match.start, self._candidates.finditer(text))
            if any(text[start : start + length] in self._tokens for length in self._lengths)
        }
        # A template may trim this text and join it to the next, which may finish the token.
        end = len(text.rstrip())
        tail = range(max(0, end - max(self._lengths, default=0)), end)
        starts.update(start for start in tail if text[start:end] in self._beginnings)

        cuts = [start + 1 for start in sorted(starts)]
        return _MARK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))


def unquote(rendered: str) -> tuple[str, list[int]]:
    """The text without its marks, and the offsets at which quoted spellings begin."""
    pieces = rendered.split(_MARK)
    return "".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))]
