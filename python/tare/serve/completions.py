"""/v1/completions: text or token ids, continued."""

from collections.abc import Mapping, Sequence
from typing import Any

from tare.llm.answer import Piece
from tare.serve.body import refuse
from tare.serve.errors import ApiError
from tare.serve.logprobs import Columns, for_prompt
from tare.serve.model import Model
from tare.serve.requests import CompletionRequest, Json
from tare.serve.sampling import prompts_in
from tare.serve.settings import MAX_CHOICES
from tare.serve.task import Choice, Task
from tare.text.conversation.reply import ReplyFormat

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class TextChoice(Choice):
    def __init__(
        self, index: int, echo: str | None, columns: Columns | None, returns_ids: bool
    ) -> None:
        self._index, self._echo, self._unsent = index, echo or "", echo or ""
        self._echoes = echo is not None
        self._columns, self._returns_ids = columns, returns_ids

    def add(self, piece: Piece) -> Json | None:
        if self._columns:
            self._columns.extend(piece.output.prompt_logprobs if self._echoes else ())
            self._columns.extend(piece.output.logprobs[: len(piece.tokens)])
        text, self._unsent = self._unsent + piece, ""
        if not (text or piece.finish_reason or self._columns or self._returns_ids):
            return None
        return self._json(text, self._columns and self._columns.take(), piece.tokens)

    def whole(self) -> Json:
        done = self.answer.completion()
        return self._json(
            self._echo + done.text, self._columns and self._columns.whole, done.tokens
        )

    def text_in(self, part: Json) -> str:
        return str(part["text"])

    def _json(self, text: str, logprobs: Any, tokens: list[int]) -> Json:
        reason = self.answer.finish_reason
        choice = {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return choice | {"token_ids": tokens} if self._returns_ids else choice


class CompletionTask(Task):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: Model, asked: CompletionRequest) -> None:
        super().__init__(model, asked)
        options = self.options
        self._adds_special_tokens = asked.add_special_tokens
        if options["max_tokens"] is None:
            options["max_tokens"] = max(_DEFAULT_MAX_TOKENS, options["min_tokens"] or 0)
        options["logprobs"] = asked.logprobs
        if asked.echo and asked.logprobs is not None:
            options["prompt_logprobs"] = max(asked.logprobs, asked.prompt_logprobs or 0)
        given = prompts_in(asked.prompt, "prompt")
        if len(given) * self.n > MAX_CHOICES:
            refuse("prompt", f"and n ask for more than {MAX_CHOICES} answers")

        self.prompts = [self.encode({"prompt": prompt}) for prompt in given]
        self._settle(ReplyFormat())
        for prompt, ids in zip(given, self.prompts, strict=True):
            echo = (
                self._text_of(prompt if self._kept_tokens is None else ids) if asked.echo else None
            )
            for _ in range(self.n):
                columns = None if asked.logprobs is None else Columns(model, asked.logprobs)
                if columns and echo is not None and ids:
                    columns.begin_prompt(ids, echo)
                self.choices.append(TextChoice(len(self.choices), echo, columns, self.returns_ids))

    def whole(self) -> Json:
        whole = super().whole()
        if (alternatives := self.prompt_alternatives) is not None:
            for choice, own in zip(self.choices, whole["choices"], strict=True):
                own["prompt_logprobs"] = for_prompt(
                    choice.answer.prompt_logprobs, alternatives, self.model
                )
        return whole

    def encode(self, body: Mapping[str, Any]) -> Sequence[int]:
        prompt: str | Sequence[int] = body["prompt"]
        if isinstance(prompt, str):
            self.model.check_characters(len(prompt), "prompt")
            llm, adds = self.model.llm, self._adds_special_tokens
            prompt = llm.tokenizer.encode(prompt, add_special_tokens=adds, limit=self._token_limit)
        elif (largest := max(prompt, default=0)) >= (size := self.model.llm.info.vocabulary):
            raise ApiError(f"token id {largest} is outside the vocabulary of {size}", "prompt")
        return self._fitted(prompt, "prompt")

    def _text_of(self, prompt: str | Sequence[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.model.llm.tokenizer.decode(prompt) if self.model.llm.has_tokenizer else ""
