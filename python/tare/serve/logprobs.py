"""Log-probabilities, in OpenAI's two shapes, and in vLLM's for prompts."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from tare._native import Logprobs, TokenScore
from tare.serve.model import Model


class ChatScore:
    """One token's log-probabilities. They become JSON, 30 times as large, only when sent."""

    __slots__ = ("_model", "_scores")

    def __init__(self, scores: Logprobs, model: Model) -> None:
        self._scores, self._model = scores, model

    def json(self) -> dict[str, Any]:
        others = list(map(self._entry, self._scores.alternatives))
        return self._entry(self._scores.chosen) | {"top_logprobs": others}

    def _entry(self, score: TokenScore) -> dict[str, Any]:
        raw = self._model.token_bytes(score.token)
        return {"token": _spell(raw), "logprob": score.logprob, "bytes": list(raw)}


def for_chat(scores: Sequence[Logprobs], model: Model) -> list[Any]:
    return [ChatScore(each, model) for each in scores]


def for_prompt(scores: Sequence[Logprobs], alternatives: int, model: Model) -> list[Any]:
    """Nothing predicts the first token. One outside the alternatives has no rank."""

    def entries(each: Logprobs) -> dict[int, Any]:
        ranked = [(None, each.chosen), *enumerate(each.alternatives[:alternatives], 1)]
        return {
            score.token: {
                "logprob": score.logprob,
                "rank": rank,
                "decoded_token": _spell(model.token_bytes(score.token)),
            }
            for rank, score in ranked
        }

    return [None, *map(entries, scores)]


class Columns:
    """A completion's log-probabilities, one list for each property."""

    def __init__(self, model: Model, alternatives: int) -> None:
        self._model, self._alternatives = model, alternatives
        self._offset = 0
        self._taken = 0
        self.whole: dict[str, list[Any]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }

    def begin_prompt(self, prompt: Sequence[int], text: str) -> None:
        """Nothing predicts the first token. A BOS or a leading space may be missing from `text`."""
        self._offset = len(text) - sum(_letters(self._model.token_bytes(id)) for id in prompt)
        self._add(prompt[0], None, None)

    def extend(self, scores: Sequence[Logprobs]) -> None:
        for each in scores:
            top: dict[str, float] = {}
            for score in (*each.alternatives[: self._alternatives], each.chosen):
                top.setdefault(_spell(self._model.token_bytes(score.token)), score.logprob)
            self._add(each.chosen.token, each.chosen.logprob, top)

    def take(self) -> dict[str, list[Any]]:
        """What has been added since the last call."""
        start, self._taken = self._taken, len(self.whole["tokens"])
        return {name: column[start:] for name, column in self.whole.items()}

    def _add(self, token: int, logprob: float | None, top: dict[str, float] | None) -> None:
        raw = self._model.token_bytes(token)
        row = (_spell(raw), logprob, top, max(self._offset, 0))
        for column, value in zip(self.whole.values(), row, strict=True):
            column.append(value)
        self._offset += _letters(raw)


@cache
def _spell(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _letters(raw: bytes) -> int:
    """How many characters begin in some UTF-8."""
    return len(raw) if raw.isascii() else sum(byte & 0xC0 != 0x80 for byte in raw)
