"""An answer's tokens to text as they arrive, at a cost per token that does not grow with it."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tare.errors import TareError

if TYPE_CHECKING:
    from tare.text.tokenizer import Tokenizer

MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 4096

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4  # A character has at most four bytes.
_MAX_PENDING_TOKENS = 12


class Detokenizer:
    """Gives whole characters only.

    A token's text depends on its neighbours, so new tokens are decoded after a few earlier ones
    (the context), whose own text is then cut off.
    """

    def __init__(
        self, tokenizer: "Tokenizer", *, continues_text: bool = False, shown: Collection[int] = ()
    ) -> None:
        """Some tokenizers drop the space before a text's first word, unless it `continues_text`.

        Special tokens have no text, but for those in `shown`.
        """
        self._shown = shown
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._set_context(tokenizer.encode("a", add_special_tokens=False) if continues_text else [])

    def push(self, token: int) -> str:
        if token in self._tokenizer.special_ids and token not in self._shown:
            return ""
        self._pending.append(token)
        text = self.flush()
        if not text.endswith(_UNFINISHED):
            self._set_context(self._pending)
            return text
        if len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        # In a long run without a clean cut, only the last character can still change.
        self._set_context(self._pending[-_CHARACTER_TOKENS:])
        self._given -= 1
        return text[:-1]

    def flush(self) -> str:
        """What is held back, with U+FFFD for an unfinished character."""
        return self._tokenizer.decode(self._context + self._pending)[self._given :]

    def _set_context(self, tokens: list[int]) -> None:
        self._context, self._pending = tokens, []
        self._given = len(self._tokenizer.decode(tokens))


class StopFilter:
    """Passes text up to the first stop string, holding back whatever might begin one."""

    def __init__(self, stop: str | Sequence[str] = ()) -> None:
        self._strings = [stop] if isinstance(stop, str) else stop
        if not isinstance(self._strings, list | tuple) or len(self._strings) > MAX_STOP_STRINGS:
            raise TareError(f"stop must be a string or a list of at most {MAX_STOP_STRINGS}")
        if not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARACTERS for s in self._strings):
            raise TareError(f"a stop string must be text of 1 to {MAX_STOP_CHARACTERS} characters")
        self._held = ""
        #: The stop string that ended the text.
        self.found: str | None = None

    def push(self, text: str) -> str:
        if self.found:
            return ""
        text = self._held + text
        # The string that ends first wins, so that it does not matter how the text was divided.
        found = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self._held, self.found = "", text[start:end]
            return text[:start]
        safe = min((possible_start(text, stop) for stop in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


class TextStream:
    """The text of one answer: `push` each token, and `flush` once after the last."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        stop: str | Sequence[str] = (),
        *,
        continues_text: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, continues_text=continues_text, shown=shown)
        self._filter = StopFilter(stop)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        return self._filter.found

    def push(self, token: int) -> str:
        return self._answer_in(self._detokenizer.push(token), last=False)

    def flush(self) -> str:
        return self._answer_in(self._detokenizer.flush(), last=True) + self._filter.flush()

    def _answer_in(self, text: str, *, last: bool) -> str:
        return self._filter.push(text)


def possible_start(text: str, stop: str) -> int:
    """The offset of the longest suffix of `text` that is a prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
