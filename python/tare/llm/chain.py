"""Calls whose prompts hold the answers of other calls, after Grape.

Every call is submitted at once with an open prompt, which grows as the answers in it do. Text can
merge into one token across a seam, so what is appended early is only a prediction. Each later
encoding is checked against it, and a mispredicted call starts again, mostly from the prefix cache.
"""

import graphlib
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tare import _native
from tare.errors import TareError, naming
from tare.llm.answer import Answer, Completion, cancel_all, wait_for_output
from tare.llm.calls import Call
from tare.text.images import without_images

MAX_CALLS = 64
MAX_REFERENCES = 256

_ENDINGS = ("a", "9")  # Two ways for an unfinished answer to go on.
_UNSETTLED_TOKENS = 2  # Those that later text is likely to merge with.
_MIN_PENDING_CHARACTERS = 48


@dataclass
class _Link:
    needs: list[str]
    given: Sequence[int] = field(default_factory=list)  # The prompt that the engine has.
    pending: int = 0  # The characters of answers that are not in `given` yet.
    texts: list[str] = field(default_factory=list)
    finished: bool = False


class Chain:
    """`extend` every call in `order` with its `prompt`, and then each one that `add_text` names."""

    def __init__(
        self,
        calls: Mapping[str, Call],
        encode: Callable[[str, Call], Sequence[int]],
        submit: Callable[[str, Sequence[int], bool], Answer],
    ) -> None:
        """`encode` gets a call with the answers filled in; `submit`, whether its prompt is open."""
        if not isinstance(calls, Mapping) or not 0 < len(calls) <= MAX_CALLS:
            raise TareError(f"a chain maps names to calls, and has 1 to {MAX_CALLS} of them")
        self._calls, self._encode, self._submit = calls, encode, submit
        self._links = {name: _Link(self._needs(name)) for name in calls}
        graph = {name: link.needs for name, link in self._links.items()}
        try:
            self.order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(reprlib.repr, error.args[1]))
            raise TareError(f"the calls form a cycle: {cycle}") from None
        #: By name. `extend` replaces the answer of a call that starts again.
        self.answers: dict[str, Answer] = {}

    def prompt(self, name: str) -> Sequence[int]:
        """The tokens that the call's prompt is expected to begin with. It changes nothing."""
        if not self._is_open(name):
            with blaming(name):
                return self._encode_with(name, "")
        try:
            one, other = (self._encode_with(name, ending) for ending in _ENDINGS)
        except TareError:  # Only the real prompt decides whether the call is valid.
            return self._links[name].given
        pairs = enumerate(zip(one, other, strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
        return one[: max(shared - _UNSETTLED_TOKENS, 0)]

    def extend(self, name: str, prompt: Sequence[int]) -> None:
        link, is_open, answer = self._links[name], self._is_open(name), self.answers.get(name)
        link.pending = 0
        with blaming(name):
            if answer is not None and prompt[: len(link.given)] == link.given:
                answer.generation.append(prompt[len(link.given) :])
                if not is_open:
                    answer.generation.close_prompt()
            elif answer is not None and is_open and link.given[: len(prompt)] == prompt:
                return
            else:
                if answer is not None:
                    answer.cancel()
                self.answers[name] = self._submit(name, prompt, is_open)
        link.given = prompt

    def add_text(self, name: str, text: str, *, finished: bool) -> list[str]:
        """Takes the next text of an answer, and returns the calls that are worth extending."""
        self._links[name].texts.append(text)
        self._links[name].finished = finished
        due = []
        for reader, link in self._links.items():
            if name in link.needs:
                link.pending += len(text)
                # The whole prompt is encoded each time, so a long one waits for more.
                if finished or link.pending >= max(_MIN_PENDING_CHARACTERS, len(link.given) // 8):
                    due.append(reader)
        return due

    def run(self, notifier: _native.Notifier) -> dict[str, Completion]:
        """Blocks until every call has been answered."""
        try:
            for name in self.order:
                self.extend(name, self.prompt(name))
            while not all(link.finished for link in self._links.values()):
                ready = wait_for_output(notifier)
                for name, answer in self.answers.items():
                    if answer.id in ready and (piece := answer.read()) is not None:
                        for reader in self.add_text(
                            name, piece, finished=bool(piece.finish_reason)
                        ):
                            self.extend(reader, self.prompt(reader))
        finally:
            cancel_all(list(self.answers.values()))
        return {name: self.answers[name].scored_completion() for name in self._calls}

    def _is_open(self, name: str) -> bool:
        return not all(self._links[need].finished for need in self._links[name].needs)

    def _encode_with(self, name: str, ending: str) -> Sequence[int]:
        def answer_of(need: str) -> str:
            link = self._links[need]
            return "".join(link.texts) + ("" if link.finished else ending)

        prompt = self._encode(name, fill(self._calls[name], answer_of))
        return (
            without_images(prompt, "a call with answers in it")
            if self._links[name].needs
            else prompt
        )

    def _needs(self, name: str) -> list[str]:
        call, needs = self._calls[name], list[str]()

        def note(need: str) -> str:
            if need not in self._calls:
                raise TareError(f"there is no call named {reprlib.repr(need)}")
            needs.append(need)
            if len(needs) > MAX_REFERENCES:
                raise TareError(f"a call may hold at most {MAX_REFERENCES} answers")
            return ""

        with blaming(name):
            if not isinstance(call, Mapping) or ("prompt" in call) == ("messages" in call):
                raise TareError("expected an object with either a prompt or messages")
            fill(call, note)
        return needs


def fill(call: Call, answer_of: Callable[[str], str]) -> Call:
    """The call as it would be made by itself."""
    if "prompt" in call:
        return {**call, "prompt": _join(call["prompt"], answer_of)}
    if not isinstance(call["messages"], list | tuple):
        return call
    messages = [
        {**message, "content": _join(message["content"], answer_of)}
        if isinstance(message, Mapping) and "content" in message
        else message
        for message in call["messages"]
    ]
    return {**call, "messages": messages}


def blaming(name: str) -> AbstractContextManager[None]:
    return naming(f"call {reprlib.repr(name)}: ")


def _join(parts: Any, answer_of: Callable[[str], str]) -> Any:
    """A list of text and answers as one string. Anything else is left as it is."""
    if not isinstance(parts, list | tuple) or not any(map(_is_answer, parts)):
        return parts
    if not all(isinstance(part, str) or _is_answer(part) for part in parts):
        raise TareError('a list with an answer in it holds only strings and {"answer": NAME}')
    return "".join(part if isinstance(part, str) else answer_of(part["answer"]) for part in parts)


def _is_answer(part: Any) -> bool:
    return isinstance(part, dict) and len(part) == 1 and isinstance(part.get("answer"), str)
