"""Rebuilds a model's tokenizer from the vocabulary in its GGUF file.

The file has the tokens, and merges or scores. Of how text is split before that it has only a
name, so the rest is here: each pattern is that of the family's own tokenizer.json.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers.models import BPE, Unigram, WordPiece
from tokenizers.pre_tokenizers import (
    BertPreTokenizer,
    ByteLevel,
    Digits,
    Metaspace,
    Sequence,
    Split,
    WhitespaceSplit,
)

from tare.core.gguf import read_metadata
from tare.errors import TareError, first_line

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_MAX_PIECE_CHARACTERS = 512  # Finding the merges of one takes quadratic time.
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class _Splitting:
    pattern: str | None = None  # Or else GPT-2's.
    earlier: tuple[str, ...] = ()  # Patterns that split the text before that one does.
    lone_digits: bool = False
    composes: bool = False  # To Unicode's NFC.
    whole_words: bool = False  # A word that is a token is not merged from its letters.
    adds_bos: bool = False  # Unless the file says.


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 roberta-bpe": _Splitting(),
        "smollm starcoder refact": _Splitting(lone_digits=True),
        "llama-bpe llama3 llama-v3": _Splitting(
            _words(r"\p{N}{1,3}"), whole_words=True, adds_bos=True
        ),
        "smaug-bpe glm4": _Splitting(_words(r"\p{N}{1,3}"), whole_words=True),
        "dbrx": _Splitting(_words(r"\p{N}{1,3}")),
        "qwen2 deepseek-r1-qwen": _Splitting(_words(r"\p{N}"), composes=True),
        "qwen35": _Splitting(_words(r"\p{N}", r"\p{L}\p{M}"), composes=True),
        "tekken pixtral": _Splitting(_cased_words(r"\p{N}"), whole_words=True, adds_bos=True),
        "deepseek-v3": _Splitting(
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
            earlier=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),
        ),
        "gpt-4o": _Splitting(_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")),
    }.items()
    for name in names.split()
}


def read_tokenizer(path: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and what a tokenizer_config.json would hold."""
    metadata = read_metadata(path, "")
    try:
        vocabulary = _Vocabulary(metadata)
        return vocabulary.tokenizer(), vocabulary.config()
    except TareError as error:
        raise TareError(f"{path}: {error}") from None
    except KeyError as error:
        raise TareError(f"{path}: lacks tokenizer.ggml.{error.args[0]}") from None
    except Exception as error:  # tokenizers raises nothing narrower.
        raise TareError(f"{path}: not a valid tokenizer: {first_line(error)}") from error


class _Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self._architecture = metadata.get("general.architecture")
        self._templates = _under("tokenizer.chat_template.", metadata)
        if "tokenizer.chat_template" in metadata:
            self._templates["default"] = metadata["tokenizer.chat_template"]
        self._keys = keys = _under("tokenizer.ggml.", metadata)
        self._types: list[int] = keys.get("token_type") or [_NORMAL] * len(keys["tokens"])
        if len(self._types) != len(keys["tokens"]):
            raise TareError("its tokens and their types differ in number")
        while self._types and self._types[-1] == _UNUSED:  # They pad the embedding.
            self._types.pop()
        self._tokens: list[str] = keys["tokens"][: len(self._types)]
        if keys.get("model") == "bert":
            self._tokens = list(map(_as_word_piece, self._tokens, self._types))
        self._ids = {token: index for index, token in enumerate(self._tokens)}
        if len(self._ids) < len(self._tokens):
            twice = next(t for index, t in enumerate(self._tokens) if self._ids[t] != index)
            raise TareError(f"it has the token {twice[:100]!r} twice")

    def config(self) -> dict[str, Any]:
        named = {f"{name}_token": self._named(key) for name, key in _NAMED_TOKENS.items()}
        return named | {"chat_template": self._templates}

    def tokenizer(self) -> Tokenizer:
        makers = {
            "gpt2": self._byte_level,
            "llama": self._pieces,
            "gemma4": self._pieces,
            "bert": self._word_pieces,
            "t5": self._unigram,
        }
        if (name := self._keys["model"]) not in makers:
            raise TareError(
                f"tokenizer.ggml.model is {name!r:.100}, but only {', '.join(makers)} work"
            )
        tokenizer = makers[name]()
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=kind != _USER_DEFINED,
                    normalized=False,
                    rstrip=self._eats_blanks(token),
                )
                for token, kind in zip(self._tokens, self._types, strict=True)
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        is_encoder = self._architecture == "bert"
        tokenizer.post_processor = self._encoder_ends() if is_encoder else self._decoder_ends()
        return tokenizer

    def _decoder_ends(self) -> processors.PostProcessor:
        adds_bos = self._keys["model"] != "gpt2" or _SPLITTINGS[self._keys["pre"]].adds_bos
        wanted = {
            "bos": self._keys.get("add_bos_token", adds_bos),
            "eos": self._keys.get("add_eos_token"),
        }
        ends = {key: token for key in wanted if wanted[key] and (token := self._named(key))}
        return processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part in {*ends, "$A"}],
            special_tokens=[
                {"id": key, "ids": [self._ids[token]], "tokens": [token]}
                for key, token in ends.items()
            ],
        )

    def _encoder_ends(self) -> processors.PostProcessor:
        is_bert = self._keys["model"] == "bert"
        first = self._named("cls") or self._named("bos") or "[CLS]"
        last = self._named("seperator") or self._named("eos") or "[SEP]"  # So GGUF spells it.
        ends = (last, self._ids[last]), (first, self._ids[first])
        if is_bert:
            return processors.BertProcessing(*ends)
        return processors.RobertaProcessing(*ends, add_prefix_space=False)

    def _word_pieces(self) -> Tokenizer:
        tokenizer = Tokenizer(WordPiece(self._ids, unk_token=self._named("unknown") or "[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=self._keys.get("normalizer.lowercase", True),
            strip_accents=self._keys.get("normalizer.strip_accents"),
        )
        tokenizer.pre_tokenizer, tokenizer.decoder = BertPreTokenizer(), decoders.WordPiece()
        return tokenizer

    def _unigram(self) -> Tokenizer:
        scored = list(zip(self._tokens, self._keys["scores"], strict=False))
        tokenizer = Tokenizer(Unigram(scored, self._types.index(_UNKNOWN)))
        if table := self._keys.get("precompiled_charsmap"):
            tokenizer.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in table))
        prefix = "always" if self._keys.get("add_space_prefix") else "never"
        tokenizer.pre_tokenizer = Sequence([WhitespaceSplit(), Metaspace(_SPACE, prefix)])
        tokenizer.decoder = decoders.Metaspace(_SPACE, prefix)
        return tokenizer

    def _byte_level(self) -> Tokenizer:
        name = self._keys.get("pre")
        if name not in _SPLITTINGS:
            found = "missing" if name is None else f"{name!r:.100}"
            raise TareError(
                f"tokenizer.ggml.pre is {found}, but the pre-tokenizers that work are "
                + ", ".join(_SPLITTINGS)
            )
        # llama.cpp's converter takes Granite's for Refact's, which splits digits apart.
        is_granite = str(self._architecture).startswith("granite") and name == "refact"
        how = _SPLITTINGS["gpt-2" if is_granite else name]
        tokenizer = Tokenizer(BPE(self._ids, self._listed_merges(), ignore_merges=how.whole_words))
        if how.composes:
            tokenizer.normalizer = normalizers.NFC()
        steps: list[Any] = [Digits(individual_digits=True)] if how.lone_digits else []
        steps += [Split(Regex(each), "isolated") for each in (*how.earlier, how.pattern) if each]
        steps += [ByteLevel(add_prefix_space=False, use_regex=not how.pattern)]
        tokenizer.pre_tokenizer = Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _pieces(self) -> Tokenizer:
        """SentencePiece's BPE, which falls back on bytes."""
        is_listed = self._keys["model"] == "gemma4"
        merges = self._listed_merges() if is_listed else self._scored_merges()
        unknown = self._named("unknown")
        tokenizer = Tokenizer(
            BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        has_prefix = self._keys.get("add_space_prefix", not is_listed)
        # No key says that Mistral's put a space only before the text, and not after added tokens.
        is_mistral = "[INST]" in self._ids or " [INST]" in str(self._templates)
        if has_prefix and is_mistral:
            tokenizer.pre_tokenizer = Metaspace(_SPACE, "first", split=False)
        else:
            prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
            tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [decoders.Strip(" ", left=1)] if has_prefix else []
        tokenizer.decoder = decoders.Sequence([*steps, *strip])
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        ids = self._ids
        merges = [merge.partition(" ")[::2] for merge in self._keys["merges"]]
        if not all(left + right in ids for left, right in merges):  # tokenizers would panic.
            raise TareError("one of its merges gives no token")
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """Every way to make a piece of two others, the best pieces first."""
        ids, scores = self._ids, self._keys["scores"]
        if len(set(scores)) == 1:  # It was converted from a tokenizer.json, which has none.
            scores = range(0, -len(ids), -1)
        ranked = [
            (scores[index], cut, len(piece), piece)
            for index, piece in enumerate(self._tokens)
            if self._types[index] == _NORMAL and len(piece) <= _MAX_PIECE_CHARACTERS
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        ranked.sort(reverse=True)
        return [(piece[:cut], piece[cut:]) for _, cut, _, piece in ranked]

    def _named(self, key: str) -> str | None:
        index = self._keys.get(f"{key}_token_id")
        return self._tokens[index] if index is not None and 0 <= index < len(self._tokens) else None

    def _eats_blanks(self, token: str) -> bool:
        """GGUF drops this flag, which Phi's tokens have."""
        return self._architecture == "phi3" and token not in ("<unk>", "<s>", "<|endoftext|>")


def _as_word_piece(token: str, kind: int) -> str:
    """GGUF marks the pieces that begin a word, and WordPiece those that continue one."""
    if kind in (_UNKNOWN, _CONTROL):
        return token
    return token[1:] if token.startswith(_SPACE) else f"##{token}"


def _under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}
