"""The requests that generate nothing, but have text to convert. They run in a worker."""

from collections.abc import Callable
from typing import NamedTuple

from tare import _native
from tare.core.values import choose
from tare.errors import ContextError
from tare.serve.body import refuse
from tare.serve.chat import Prompter
from tare.serve.model import Model, Models
from tare.serve.requests import DetokenizeRequest, ExportRequest, TokenizeRequest
from tare.serve.responders import Converted
from tare.serve.sampling import checked_salt, first_of
from tare.text.images import without_images

_LEAST_COUNTED_TOKENS = 1 << 18


def counted(model: Model, encode: Callable[[int], list[int]]) -> list[int]:
    """Clients count tokens in order to cut text, so it may be longer than the context."""
    limit = max(2 * model.llm.info.context, _LEAST_COUNTED_TOKENS)
    try:
        return encode(limit)
    except ContextError:
        raise ContextError(f"the text is too long to count: the limit is {limit} tokens") from None


def tokenize(models: Models, asked: TokenizeRequest) -> Converted:
    model = models.find(asked.model)
    tokens = counted(model, lambda limit: _tokens_in(model, asked, limit))
    result = {"tokens": tokens, "count": len(tokens), "max_model_len": model.llm.info.context}
    if asked.return_token_strs:
        result["token_strs"] = [model.token_bytes(id).decode(errors="replace") for id in tokens]
    return Converted(result)


def _tokens_in(model: Model, asked: TokenizeRequest, limit: int) -> list[int]:
    if asked.messages is not None:
        return Prompter(model, asked).prompt(asked.messages, limit).tokens
    if (text := first_of(asked.content, asked.prompt)) is None:
        refuse("prompt", "is required")
    adds = first_of(asked.add_special_tokens, asked.add_special, asked.content is None)
    model.check_characters(len(text), "prompt")
    return model.llm.tokenizer.encode(text, add_special_tokens=bool(adds), limit=limit)


def detokenize(models: Models, asked: DetokenizeRequest) -> Converted:
    model = models.find(asked.model)
    model.check_characters(len(asked.tokens), "tokens")
    if (largest := max(asked.tokens, default=0)) >= model.llm.tokenizer.size:
        refuse("tokens", f"holds {largest}, which is outside the vocabulary")
    text = model.llm.tokenizer.decode(asked.tokens)
    return Converted({"prompt": text, "content": text})


class Export(NamedTuple):
    """A request to /v1/kv."""

    prompt: list[int]
    profile: str
    cache_salt: str
    stream_salt: str | None
    held_tokens: int


def read_export(models: Models, asked: ExportRequest) -> Export:
    model = models.find(asked.model)
    if model.name not in model.settings.names:
        refuse("model", "must be the server's first, and no adapter")
    if asked.messages is not None:
        prompt = Prompter(model, asked).prompt(asked.messages).tokens
        without_images(prompt, "a prefix that is sent")
    elif isinstance(asked.prompt, str):
        model.check_characters(len(asked.prompt), "prompt")
        prompt = model.llm.tokenizer.encode(asked.prompt, limit=model.llm.info.context)
    elif asked.prompt is not None:
        prompt = asked.prompt
    else:
        refuse("prompt", "is required")
    model.check_room(len(prompt), "prompt", is_answered=False)
    if asked.held_tokens > len(prompt):
        refuse("held_tokens", f"must be from 0 to {len(prompt)}")
    return Export(
        prompt,
        choose(_native.KvProfile, "profile", asked.profile).name,
        checked_salt(asked.cache_salt, "cache_salt") or "",
        checked_salt(asked.stream_salt, "stream_salt"),
        asked.held_tokens,
    )
