"""A model's tokenizer.json, with what its other files say about special tokens."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tare.core.files import read_json, read_text
from tare.errors import ContextError, TareError, first_line
from tare.text import gguf

# About two million tokens of English.
MAX_TEXT_CHARACTERS = 1 << 23

_LONG_TEXT_CHARACTERS = 4096
# Text with more bytes than this for each token that it may have is first counted in parts.
_LIKELY_BYTES_PER_TOKEN = 6
_PART_CHARACTERS = 1 << 14
_TOKENS_PER_CUT = 64  # More than cutting a text in two can add.
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Byte-level vocabularies spell a visible byte as itself, and the others, in order, from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        """`folder` may be a GGUF file."""
        read = gguf.read_tokenizer if folder.is_file() else _read_folder
        self._backend, self.config = read(folder)
        # Settings left over from training would silently cut prompts short.
        self._backend.no_truncation()
        self._backend.no_padding()

        #: "bos_token", "eos_token" and the like, as chat templates name them.
        self.named_tokens = _named_tokens(read_json(folder / "special_tokens_map.json"))
        self.named_tokens |= _named_tokens(self.config)
        try:
            self._add_declared_tokens()
        except (LookupError, TypeError, ValueError) as error:
            message = f"{folder / 'tokenizer_config.json'}: malformed added_tokens_decoder"
            raise TareError(message) from error

        added = self._backend.get_added_tokens_decoder()
        #: Tokens that are matched in the text before the rest of it is split, by id.
        self.added_tokens: dict[int, str] = {key: token.content for key, token in added.items()}
        #: Tokens that steer the model and are no part of an answer's text.
        self.special_ids = frozenset(
            key
            for key, token in added.items()
            if token.special or token.content in self.named_tokens.values()
        )
        #: One past the last id. A model's vocabulary may be padded beyond it.
        self.size: int = max(
            self._backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1
        )

    def id_of(self, name: str) -> int | None:
        """The id of a named token, such as "eos_token"."""
        token = self.named_tokens.get(name)
        return None if token is None else self._backend.token_to_id(token)

    def vocabulary(self) -> dict[str, int]:
        """The ids of the tokens that text is made of. Fine-tuning often renames the others."""
        ids: dict[str, int] = self._backend.get_vocab(with_added_tokens=False)
        return {piece: token for piece, token in ids.items() if token not in self.added_tokens}

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of a raw prompt, in which a control token's spelling means that token.

        `limit`, in tokens, bounds the time and memory: a text far past it is refused half read.
        The caller still checks the length of the result.
        """
        self._refuse_far_past(text, limit)
        encoding = _encode(self._backend, text, add_special_tokens)
        ids: list[int] = encoding.ids
        begins_twice = ids[:2] == [self.id_of("bos_token")] * 2
        return ids[1:] if begins_twice and encoding.sequence_ids[0] is None else ids

    def encode_quoting(
        self, text: str, quoted: Sequence[int], *, limit: int | None = None
    ) -> list[int]:
        """The ids of a rendered chat. No added token begins at the sorted offsets `quoted`."""
        self._refuse_far_past(text, limit)
        encoding = _encode(self._backend, text, add_special_tokens=False)
        ids: list[int] = encoding.ids
        if not quoted:
            return ids

        # The added tokens that stay divide the text into stretches that are encoded independently.
        offsets = encoding.offsets
        result: list[int] = []
        first_token = first_character = 0
        has_quote = False
        for index, token in enumerate(ids):
            if token not in self.added_tokens:
                continue
            begin, end = offsets[index]
            if bisect_left(quoted, begin) < bisect_left(quoted, end):
                has_quote = True
                continue
            if has_quote:
                result += self._encode_plainly(text, first_character, begin)
            else:
                result += ids[first_token:index]
            result.append(token)
            first_token, first_character, has_quote = index + 1, end, False
        if has_quote:
            return result + self._encode_plainly(text, first_character, len(text))
        return result + ids[first_token:]

    def encode_whole(
        self, texts: Sequence[str | tuple[str, str]], limit: int | None = None, side: str = "right"
    ) -> list[tokenizers.Encoding]:
        """Texts or pairs with their special tokens. With a `limit`, each is cut to fit it."""
        for text in texts:
            _checked_size(text if isinstance(text, str) else "".join(text))
        backend = self._backend
        if len(texts) == 1:
            encodings = [backend.encode(*([texts[0]] if isinstance(texts[0], str) else texts[0]))]
        else:
            encodings = backend.encode_batch_fast(texts)
        return [
            encoding if limit is None or len(encoding) <= limit else self._cut(text, limit, side)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _cut(self, text: str | tuple[str, str], limit: int, side: str) -> tokenizers.Encoding:
        """Of a pair, the longer text loses tokens first."""
        parts = [
            _encode(self._backend, part, False)
            for part in ([text] if isinstance(text, str) else text)
        ]
        room = limit - self._backend.num_special_tokens_to_add(len(parts) == 2)
        if room < len(parts):
            raise ContextError(f"{limit} tokens leave no room for any text")
        for left, part in enumerate(sorted(parts, key=len), -len(parts)):
            part.truncate(room // -left, direction=side)
            room -= len(part)
        return self._backend.post_process(parts[0], parts[1] if len(parts) == 2 else None)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included."""
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        lead, lead_text = self._lead
        text = self.decode([*lead, token])[len(lead_text) :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            spelling = self._backend.id_to_token(token) or ""
            if match := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(match[1])
            if all(letter in _BYTE_OF_LETTER for letter in spelling):
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()

    def to_json(self) -> str:
        """A tokenizer.json that includes the tokens which only the other files declare."""
        source: str = self._backend.to_str()
        return source

    @cached_property
    def _lead(self) -> tuple[list[int], str]:
        ids = self.encode("a", add_special_tokens=False)
        return ids, self.decode(ids)

    def _refuse_far_past(self, text: str, limit: int | None) -> None:
        """The backend takes about 160 bytes of memory for each byte that it is given at once."""
        size = _checked_size(text)
        if limit is None or size <= max(_LIKELY_BYTES_PER_TOKEN * limit, _PART_CHARACTERS):
            return
        least = 0
        for start in range(0, len(text), _PART_CHARACTERS):
            part = text[start : start + _PART_CHARACTERS]
            least += len(_encode(self._backend, part, False)) - _TOKENS_PER_CUT
            if least > limit:
                raise ContextError(
                    f"the maximum context length is {limit} tokens, and the prompt has more"
                )

    def _add_declared_tokens(self) -> None:
        declared = self.config.get("added_tokens_decoder") or {}
        for key in sorted(declared, key=int):
            token = declared[key]
            if self._backend.token_to_id(token["content"]) is None:
                flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
                self._backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])

    def _encode_plainly(self, text: str, begin: int, end: int) -> list[int]:
        plain, anchor = self._plain
        # Some tokenizers put a space before the start of the text, but not after an added token.
        skipped = 1 if begin else 0
        ids = _encode(plain, anchor * skipped + text[begin:end], False).ids[skipped:]
        result: list[int] = []
        for token in ids:
            if spelling := self.added_tokens.get(token):  # Plain text merged into an added token.
                result += [
                    piece.id for letter in spelling for piece in plain.model.tokenize(letter)
                ]
            else:
                result.append(token)
        return result

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, str]:
        """The same vocabulary with just one added token, which no text contains; and that token."""
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer = self._backend.normalizer
        plain.pre_tokenizer = self._backend.pre_tokenizer
        anchor = secrets.token_hex()
        plain.add_special_tokens([anchor])
        return plain, anchor


def _read_folder(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    path = folder / "tokenizer.json"
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise TareError(f"{path}: not a valid tokenizer: {first_line(error)}") from error
    return backend, read_json(folder / "tokenizer_config.json")


def _checked_size(text: str) -> int:
    """In bytes of UTF-8."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ContextError(
            f"the prompt has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}"
        )
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise TareError(f"the prompt is not valid UTF-8 at character {error.start}") from error


def _encode(
    backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool
) -> tokenizers.Encoding:
    if len(text) < _LONG_TEXT_CHARACTERS:
        return backend.encode(text, add_special_tokens=add_special_tokens)
    # This releases the GIL, but starts a pool of threads.
    return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {}
    for name, token in (config | extra if isinstance(extra, dict) else config).items():
        content = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(content, str):
            named[name] = content
    return named
