"""A request that has been read and checked, and the answers that it asks for."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tare import _native
from tare.llm.answer import Answer, Piece
from tare.llm.calls import NO_LIMIT, for_choice, require_free_ending, truncated
from tare.serve.body import refuse
from tare.serve.model import Model
from tare.serve.requests import Answered, Json
from tare.serve.sampling import constraint_of, read_options
from tare.serve.settings import MAX_SCORES, MAX_TOKEN_RULES
from tare.text.conversation.reply import ReplyFormat

if TYPE_CHECKING:
    from tare.llm.guide import Guide

# How often an answer that nobody watches is read, so that none is ever decoded all at once.
_UNWATCHED_SECONDS = 1.0


class Choice(ABC):
    """One answer, as JSON. Its streamed parts add up to the whole."""

    #: Set when it is submitted.
    answer: Answer

    def opening(self) -> Json | None:
        """What a stream may say of it before its first piece."""
        return None

    @abstractmethod
    def add(self, piece: Piece) -> Json | None:
        """Takes the next piece, and returns what a stream should say of it."""

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def text_in(self, part: Json) -> str:
        """What a later call in a chain gets from a result of `add`."""


class Task(ABC):
    """It is made in a worker, and may be pickled until it is submitted."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, model: Model, asked: Answered) -> None:
        self.model = model
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model.name,
        }
        self.stream, self.include_usage, self.n = asked.stream, asked.includes_usage, asked.n
        self.options = read_options(asked, model)
        self.options["prompt_logprobs"] = self.prompt_alternatives = asked.prompt_logprobs
        if asked.stream and asked.prompt_logprobs is not None:
            refuse("prompt_logprobs", "cannot be streamed")
        self._constraint = constraint_of(asked)
        self._kept_tokens = asked.truncate_prompt_tokens
        #: The bound on tokenizing a prompt.
        self._token_limit = model.llm.info.context if self._kept_tokens is None else NO_LIMIT
        self.returns_ids = asked.return_token_ids or not model.llm.has_tokenizer
        self.shown: Collection[int] = ()
        if not asked.skip_special_tokens:
            self.shown = range(model.llm.info.vocabulary)
        self.prompts: list[Sequence[int]] = []
        self.reply: ReplyFormat | None = None
        #: `n` for each prompt, in order.
        self.choices: list[Choice] = []
        self.guide: Guide | None = None

    @abstractmethod
    def encode(self, body: Mapping[str, Any]) -> Sequence[int]:
        """The prompt of a request that differs from this one only in its text."""

    def submit(
        self,
        index: int,
        prompt: Sequence[int],
        notifier: _native.Notifier,
        *,
        watched: bool,
        is_open: bool = False,
    ) -> Answer:
        options, choice = for_choice(self.options, index % self.n), self.choices[index]
        watched = watched or bool(options["stop"])
        choice.answer = self.model.llm.submit(
            prompt,
            options,
            notifier,
            reply=self.reply,
            shown=self.shown,
            guide=self.guide,
            open_prompt=is_open,
            notify_seconds=self.model.settings.stream_seconds if watched else _UNWATCHED_SECONDS,
        )
        return choice.answer

    def chunk(self, parts: list[Json]) -> Json:
        return {**self._head, "object": self.CHUNK_OBJECT, "choices": parts}

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self.choices]
        return {**self._head, "object": self.OBJECT, "choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many answers it has."""
        completions = [choice.answer.completion() for choice in self.choices]
        prompt = sum(each.prompt_tokens for each in completions[:: self.n])
        cached = sum(each.cached_tokens for each in completions[:: self.n])
        generated = sum(len(each.tokens) for each in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _fitted(self, tokens: Sequence[int], param: str) -> Sequence[int]:
        most = self.options["max_tokens"]
        tokens = truncated(tokens, self._kept_tokens, self.model.llm.info.context, most)
        self.model.check_room(len(tokens), param, is_answered=most != 0)
        return tokens

    def _settle(self, reply: ReplyFormat) -> None:
        """Checks what depends on the prompts, and compiles any grammar."""
        self._check_token_rules()
        self._check_scores()
        if self._constraint or (reply.tools and reply.tools.is_guided):
            require_free_ending(self.options)
            self.guide = self.model.llm.guide_compiler.compile(self._constraint, reply)

    def _check_token_rules(self) -> None:
        """The engine copies the logit biases and stop tokens for each answer."""
        size, options = self.model.llm.info.vocabulary, self.options
        rules = {"logit_bias": options["logit_bias"], "stop_token_ids": options["stop_tokens"]}
        for name, tokens in rules.items():
            if tokens and max(tokens) >= size:
                refuse(name, f"holds {max(tokens)}, outside the vocabulary of {size}")
            if tokens and len(tokens) * len(self.prompts) * self.n > MAX_TOKEN_RULES:
                refuse(name, f"has over {MAX_TOKEN_RULES:,} entries for all the answers")

    def _check_scores(self) -> None:
        """A single answer needs no limit here, since the context bounds it."""
        if len(self.prompts) * self.n == 1:
            return
        context, longest = self.model.llm.info.context, self.options["max_tokens"]
        answered = len(self.prompts) * (context if longest is None else min(longest, context))
        counts = {"logprobs": answered, "prompt_logprobs": sum(map(len, self.prompts))}
        scores = 0
        for name, tokens in counts.items():
            if isinstance(alternatives := self.options.get(name), int):
                scores += tokens * self.n * (alternatives + 1)
            if scores > MAX_SCORES:
                refuse(
                    name, f"could give over {MAX_SCORES:,} log-probabilities; ask for fewer tokens"
                )
