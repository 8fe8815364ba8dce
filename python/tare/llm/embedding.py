"""Texts to the requests of a model that embeds or reranks, as sentence-transformers makes them."""

import math
import reprlib
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tare import _native
from tare.core.files import read_json
from tare.core.values import assign
from tare.errors import ContextError, TareError

if TYPE_CHECKING:
    from tare.text.tokenizer import Tokenizer

#: Text, token ids, or a query and a document.
Text = str | Sequence[int] | tuple[str, str]


class Passage(NamedTuple):
    """The fields of the native Request that describe one text."""

    prompt: Sequence[int]
    instruction_tokens: int = 0
    pair_start: int = 0

    def request(self, **options: Any) -> _native.Request:
        assign(request := _native.Request(), **self._asdict(), **options)
        return request


class PassageEncoder:
    def __init__(self, folder: Path, tokenizer: "Tokenizer | None", context: int) -> None:
        self._folder, self._tokenizer, self._context = folder, tokenizer, context
        declared = read_json(folder / "config_sentence_transformers.json")
        #: The instructions that the model declares, by name.
        self.prompts: dict[str, str] = declared.get("prompts") or {}
        self._default_prompt = declared.get("default_prompt_name")
        module = read_json(folder / "sentence_bert_config.json")
        self._lowers = bool(module.get("do_lower_case"))
        self._needs_template = "message" in (module.get("modality_config") or ())

    def instruction(self, prompt: str | None = None, name: str | None = None) -> str:
        """What goes before each text: `prompt`, the declared one of that name, or the default."""
        if prompt is not None:
            return prompt
        if name is not None and name not in self.prompts:
            known = ", ".join(self.prompts) or "none"
            raise TareError(f"the model has no prompt {reprlib.repr(name)}; it declares {known}")
        return self.prompts.get(name or self._default_prompt or "") or ""

    def encode(
        self, texts: Sequence[Text], instruction: str, truncate: bool | int, first: int = 0
    ) -> list[Passage]:
        """`truncate` cuts texts to the context, or to so many tokens. Errors count from `first`."""
        if truncate is not True and truncate and not 0 < truncate <= self._context:
            raise TareError(f"texts can be cut to 1 to {self._context} tokens, not {truncate}")
        limit = self._context if truncate is True else truncate or None
        if all(isinstance(text, str) or _is_pair(text) for text in texts):
            passages = self._tokenize(texts, instruction, limit)
        elif any(isinstance(text, str) or not isinstance(text, Sequence) for text in texts):
            raise TareError("texts must be all strings, or all lists of token ids")
        else:
            passages = [Passage(ids[:limit]) for ids in texts]  # type: ignore[arg-type]
        for number, passage in enumerate(passages, first):
            if len(passage.prompt) > self._context:
                raise ContextError(
                    f"text {number} has {len(passage.prompt)} tokens, but the model takes "
                    f"{self._context}; shorten it, or ask for that with truncate"
                )
        return passages

    def _tokenize(self, texts: Sequence[Any], instruction: str, limit: int | None) -> list[Passage]:
        if (tokenizer := self._tokenizer) is None:
            raise TareError(f"{self._folder}: has no tokenizer.json, so it takes only token ids")
        if self._needs_template:
            raise TareError(
                f"{self._folder}: texts that go through a chat template are not supported"
            )
        case = str.lower if self._lowers else str
        whole = [
            case(instruction + text)
            if isinstance(text, str)
            else (case(instruction + text[0]), case(text[1]))
            for text in texts
        ]
        skipped = 0
        if instruction and (alone := tokenizer.encode_whole([case(instruction)])[0].ids):
            skipped = len(alone) - (alone[-1] in tokenizer.special_ids)
        side = "left" if tokenizer.config.get("truncation_side") == "left" else "right"
        passages = []
        for each in tokenizer.encode_whole(whole, limit, side):
            types = each.type_ids
            passages.append(
                Passage(each.ids, min(skipped, len(types)), types.index(1) if 1 in types else 0)
            )
        return passages


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and not (isinstance(dimensions, int) and 0 < dimensions <= width):
        raise TareError(f"dimensions must be from 1 to {width}, not {reprlib.repr(dimensions)}")


def shortened(embedding: Sequence[float], dimensions: int) -> "array[float]":
    """Its first elements. One of unit length is given that length again."""
    kept = embedding[:dimensions]
    length = math.hypot(*kept) if abs(math.hypot(*embedding) - 1) < 1e-4 else 1
    return array("f", [value / (length or 1) for value in kept])


def _is_pair(text: object) -> bool:
    return isinstance(text, tuple) and len(text) == 2 and all(isinstance(s, str) for s in text)
