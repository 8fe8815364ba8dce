"""API keys, and the salts that keep one key's cached prefixes from every other's."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tare.serve.errors import ApiError

_DERIVED = "key:"  # How a salt that was made from a key begins.


@dataclass(frozen=True)
class Caller:
    #: None where there is at most one key, and so nobody to be kept apart from.
    secret: bytes | None = field(default=None, repr=False)
    #: The first key is the operator's: it has the prefixes that are loaded, the metrics, and the
    #: right to be more urgent than usual.
    is_first: bool = True

    def salt(self, asked: str) -> str:
        """The salt of this caller's pages here. No other caller can ask for it."""
        return asked if self.is_first and not asked.startswith(_DERIVED) else self.peer_salt(asked)

    def peer_salt(self, asked: str) -> str:
        """The salt of this caller's pages on a prefill server, which may have other clients."""
        if self.secret is None:
            return asked
        return _DERIVED + hmac.digest(self.secret, asked.encode(), "sha256").hex()


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        digests = list(dict.fromkeys(map(_digest, keys)))
        self._callers = {
            digest: Caller(digest if len(digests) > 1 else None, is_first=index == 0)
            for index, digest in enumerate(digests)
        }

    def caller(self, headers: Mapping[str, str]) -> Caller:
        """Keys are looked up by their digests, so that timing reveals nothing about them."""
        if not self._callers:
            return Caller()
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        # Anthropic's clients have a header of their own.
        given = [key if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")]
        caller = next(
            filter(None, (self._callers.get(_digest(each.strip())) for each in given)), None
        )
        if caller is None:
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        return caller


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
