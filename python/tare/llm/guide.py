"""Holds an answer to a constraint or to tool calls, through llguidance's token masks."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tare.errors import TareError, first_line
from tare.text.conversation.constraint import Constraint
from tare.text.conversation.grammar import grammars
from tare.text.conversation.messages import FieldError
from tare.text.conversation.reply import ReplyFormat
from tare.text.tokenizer import Tokenizer

#: llguidance follows a schema's $refs by recursion, with several kilobytes for each key on the way.
STACK_BYTES = 128 << 20


@dataclass(frozen=True)
class Guide:
    """One answer's place in a grammar. Any one thread at a time may use it."""

    matcher: LLMatcher
    first_mask: bytes
    #: The option that it comes from.
    path: str

    def copy(self) -> "Guide":
        return Guide(self.matcher.deep_copy(), self.first_mask, self.path)

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        self.matcher.consume_tokens(list(tokens))
        return _mask(self.matcher, self.path)


class Compiler:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        """This takes about a second."""
        ends = {*end_tokens, tokenizer.id_of("eos_token")}
        known = sorted(end for end in ends if end is not None and end < tokenizer.size)
        try:
            self._tokenizer = LLTokenizer(tokenizer.to_json(), eos_token=known or None)
        except ValueError as error:
            raise TareError(f"llguidance cannot use the tokenizer: {first_line(error)}") from error

    def compile(self, constraint: Constraint | None, reply: ReplyFormat) -> Guide:
        """It needs a stack of STACK_BYTES: see `compile_on_thread`."""
        param = constraint.path if constraint else "tools"
        is_special = self._tokenizer.is_special_token
        special = {marker: token for marker, token in reply.tokens.items() if is_special(token)}
        limits = LLParserLimits(verbose_errors=False)
        try:
            for source in grammars(constraint, reply, special):
                matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
                if not matcher.is_error():
                    break
        except TareError as error:
            raise FieldError(f"{param} cannot be followed: {error}") from None
        return Guide(matcher, _mask(matcher, param), param)

    def compile_on_thread(self, constraint: Constraint | None, reply: ReplyFormat) -> Guide:
        with ThreadPoolExecutor(1) as pool:
            usual = threading.stack_size(STACK_BYTES)
            try:
                guide = pool.submit(self.compile, constraint, reply)
            finally:
                threading.stack_size(usual)
            return guide.result()


def _mask(matcher: LLMatcher, param: str) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise FieldError(f"{param} cannot be followed: {first_line(matcher.get_error())[:300]}")
    return mask
