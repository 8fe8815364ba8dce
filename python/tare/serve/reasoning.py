"""Separates a reply's reasoning from the rest, however the text is divided into pieces."""

from tare.text.stream import possible_start

OPEN, CLOSE = "<think>", "</think>"


class ReasoningSplitter:
    """Only a reply's first words can be reasoning. The whitespace around its tags is dropped."""

    def __init__(self, *, is_open: bool) -> None:
        """`is_open` if the prompt ends with the opening tag."""
        self._state = "thinking" if is_open else "starting"
        self._strips = is_open
        self._held = ""

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "starting":
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self._state, self._strips = start.removeprefix(OPEN), "thinking", True
            elif OPEN.startswith(start) and not last:
                text, self._held = "", text
            else:
                self._state = "answering"
        if self._state == "thinking":
            reasoning, closed, text = self._stripped(text).partition(CLOSE)
            if closed:
                self._state, self._strips = "answering", True
            if closed or last:
                reasoning = reasoning.rstrip()
            else:
                reasoning, self._held = hold_back(reasoning, CLOSE)
        return reasoning, self._stripped(text)

    def _stripped(self, text: str) -> str:
        if self._strips:
            text = text.lstrip()
            self._strips = not text
        return text


def hold_back(text: str, tag: str) -> tuple[str, str]:
    """Divides text before any whitespace and beginning of `tag` at its end."""
    certain = text[: possible_start(text, tag)].rstrip()
    return certain, text[len(certain) :]
