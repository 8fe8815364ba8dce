"""One request's answer: in pieces as it arrives, and whole."""

import select
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tare import _native
from tare.errors import TareError
from tare.text.conversation.reply import Reply, join_calls
from tare.text.stream import TextStream

if TYPE_CHECKING:
    from tare.llm.guide import Guide


class Logprob(NamedTuple):
    """A token's log-probability, before penalties and temperature."""

    token: int
    logprob: float
    #: The likeliest tokens in its place, in order.
    alternatives: dict[int, float]

    @classmethod
    def of(cls, scores: _native.Logprobs) -> "Logprob":
        others = {each.token: each.logprob for each in scores.alternatives}
        return cls(scores.chosen.token, scores.chosen.logprob, others)


@dataclass(frozen=True)
class Completion:
    text: str
    #: The end or stop token included, which `text` leaves out.
    tokens: list[int]
    #: "stop" or "length"; "cancelled" if it was broken off.
    finish_reason: str
    prompt_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)
    first_token_seconds: float = field(default=0, compare=False)
    #: The speed after the first token, or zero if there was no second.
    tokens_per_second: float = field(default=0, compare=False)
    #: The draft tokens that speculative decoding verified, and those that it accepted.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)
    #: In a chat, the thoughts and the calls, which `text` leaves out. Calls are in OpenAI's form,
    #: and have random ids.
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)
    #: If they were asked for: one for each of `tokens`, and for each of the prompt's but the first.
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        said = {key: value for key, value in more.items() if value}
        return {"role": "assistant", "content": self.text, **said}


class Piece(str):
    """The next text of an answer. It is empty while a character or a stop string is undecided."""

    tokens: list[int]
    #: None until the last piece.
    finish_reason: str | None
    #: In a chat, the next thoughts, and OpenAI's deltas for the calls that have begun or grown.
    reasoning: str
    tool_calls: list[dict[str, Any]]
    #: The engine's own output, which may go on past a stop string.
    output: _native.Output

    @property
    def text(self) -> str:
        return str(self)


class Answer:
    """Never blocks: `read` it when the notifier that it was submitted with gives its `id`."""

    def __init__(
        self,
        generation: _native.Generation,
        text: TextStream | None,
        stop_tokens: Collection[int],
        guide: "Guide | None" = None,
    ) -> None:
        self.generation = generation
        #: It goes before the message of a failure.
        self.name = ""
        self.logprobs: list[_native.Logprobs] = []
        self.prompt_logprobs: list[_native.Logprobs] = []
        self._guide = guide and guide.copy()
        if guide:
            generation.supply_mask(guide.first_mask)
        self._stream = text
        self._stop_tokens = stop_tokens
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._deltas: list[dict[str, Any]] = []
        self._tokens: list[int] = []
        self._usage: _native.Usage | None = None
        self.finish_reason: str | None = None

    @property
    def id(self) -> int:
        return self.generation.id

    @property
    def awaits_results(self) -> bool:
        """Whether it has made tool calls, of which none is unfinished."""
        return isinstance(self._stream, Reply) and self._stream.awaits_results

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if any did."""
        return self._stream.stop_string if self._stream else None

    def read(self) -> Piece | None:
        """What has arrived since the last call, if anything. Raises if the request failed."""
        output = None if self.finish_reason else self.generation.poll()
        if output is None:
            return None
        if output.finish_reason is _native.FinishReason.failed:
            raise TareError(self.name + output.error, output.error_kind.name)
        if output.finish_reason is not _native.FinishReason.none:
            self.finish_reason = output.finish_reason.name

        text, tokens = self._decode(output.tokens)
        self._texts.append(text)
        self._tokens += tokens
        self._usage = output.usage
        self.logprobs += output.logprobs[: len(tokens)]
        self.prompt_logprobs += output.prompt_logprobs
        if self._guide and tokens and not self.finish_reason:
            self.generation.supply_mask(self._guide.mask_after(tokens))
        piece = Piece(text)
        piece.tokens, piece.finish_reason, piece.output = tokens, self.finish_reason, output
        deltas = self._stream.take_deltas() if isinstance(self._stream, Reply) else ("", [])
        piece.reasoning, piece.tool_calls = deltas
        self._thoughts.append(piece.reasoning)
        self._deltas += piece.tool_calls
        return piece

    def cancel(self) -> None:
        self.generation.cancel()

    def scored_completion(self) -> Completion:
        """With any log-probabilities, which take long to convert."""
        own, prompts = (
            list(map(Logprob.of, each)) or None for each in (self.logprobs, self.prompt_logprobs)
        )
        return replace(self.completion(), logprobs=own, prompt_logprobs=prompts)

    def completion(self) -> Completion:
        """All that has been read."""
        whole = "".join(self._texts), self._tokens, self.finish_reason or "cancelled"
        if (usage := self._usage) is None:
            return Completion(*whole)
        speed = (usage.generated_tokens - 1) / usage.decode_seconds if usage.decode_seconds else 0
        return Completion(
            *whole,
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.first_token_seconds,
            speed,
            usage.drafted_tokens,
            usage.accepted_tokens,
            "".join(self._thoughts),
            join_calls(self._deltas),
        )

    def _decode(self, tokens: list[int]) -> tuple[str, list[int]]:
        """The text of `tokens`, and those of them that come before the end of a stop string."""
        if self._stream is None:
            return "", tokens
        texts = []
        for count, token in enumerate(tokens, 1):
            if token not in self._stop_tokens:
                texts.append(self._stream.push(token))
            if self._stream.stopped:
                tokens = tokens[:count]
                break
        if self.finish_reason or self._stream.stopped:
            texts.append(self._stream.flush())
        if self._stream.stopped:
            self.finish_reason = "stop"
            self.cancel()
        return "".join(texts), tokens


def follow(answers: Iterable[Answer], notifier: _native.Notifier) -> Generator[Piece, None, None]:
    """Yields the answers' pieces until all have ended. Leaving early cancels the rest."""
    running = {answer.id: answer for answer in answers}
    try:
        while running:
            for key in wait_for_output(notifier):
                if key in running and (piece := running[key].read()) is not None:
                    if piece.finish_reason:
                        del running[key]
                    yield piece
    finally:
        cancel_all(list(running.values()))


def wait_for_output(notifier: _native.Notifier) -> list[int]:
    """The ids of the answers with output. Waiting here, not in the engine, lets signals in."""
    poller = select.poll()
    poller.register(notifier, select.POLLIN)
    poller.poll()
    return notifier.take()


def cancel_all(answers: Sequence[Answer]) -> None:
    for answer in answers:
        answer.cancel()
