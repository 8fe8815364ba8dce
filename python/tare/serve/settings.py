"""The server's settings, and its fixed limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tare.core.worker import Limits

MAX_BODY_BYTES = 16 << 20
MAX_HELD_BYTES = 512 << 20  # Of all the requests in progress.
MAX_IMAGE_COPY_BYTES = 256 << 20  # Of a request's resized images, times n.
MAX_JSON_DEPTH = 64
MAX_CHOICES = 1024  # Prompts times n.
MAX_SCORES = 1 << 22  # Log-probabilities in a request, alternatives included.
MAX_TOKEN_RULES = 1 << 24  # Biases and stop tokens, over all of a request's answers.
MAX_TEXTS = 16384  # To embed or rerank, in one request.
MAX_STORED_BYTES = 64 << 20  # Of one key's stored responses.
FLEX_PRIORITY = 100
MAX_SALT_BYTES = 4096
# Longer text is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
# For a body to arrive, and for a client to read anything once its buffers are full.
CLIENT_TIMEOUT_SECONDS = 60
MAX_EXPORTS = 16  # KV streams being sent at once.
MAX_NOISE_BYTES = 32 << 20
MAX_OWN_WORKERS = 256  # Replies that have a worker to themselves. Further ones wait.
STEP_LIMITS = Limits(seconds=60, bytes=4 << 30)  # For each step of a reply, once it is read.


@dataclass(frozen=True)
class Lane:
    """Requests that are being read: parsed, rendered, tokenized, and their schemas compiled."""

    slots: int
    body_bytes: int
    least: Limits

    def limits(self, body_bytes: int) -> Limits:
        """Tokenizing takes about a second, and 160 MB, for each megabyte."""
        seconds, memory = self.least
        return Limits(seconds + 2e-6 * body_bytes, memory + min(200 * body_bytes, 2 << 30))


QUICK_LANE = Lane(slots=8, body_bytes=1 << 20, least=Limits(seconds=0.5, bytes=256 << 20))
SLOW_LANE = Lane(slots=4, body_bytes=MAX_BODY_BYTES, least=Limits(seconds=10, bytes=1 << 30))


@dataclass(frozen=True)
class Prefill:
    """The servers that prefill long prompts for this one."""

    urls: Sequence[str] = ()
    api_key: str | None = None
    min_tokens: int = 256
    timeout: float = 10
    profile: str = "auto"


@dataclass(frozen=True)
class Settings:
    #: The names that the first model answers to, and one for each other model.
    names: Sequence[str]
    further_names: Sequence[str] = ()
    #: Whether an unknown name means the first model.
    takes_any_name: bool = False
    host: str = "127.0.0.1"
    api_keys: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    #: Answers that may be running or waiting.
    capacity: int = 1088
    tool_call_parser: str = "auto"
    stream_seconds: float = 0.03
    drain_seconds: float = 30
    #: For requests that name none.
    kv_floor: str = "lossless"
    serves_kv: bool = False
    prefill: Prefill = field(default_factory=Prefill)
