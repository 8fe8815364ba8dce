"""tare.LLM: the engine, with a model's tokenizer and chat template around it."""

from __future__ import annotations

import os
import reprlib
import warnings
from collections.abc import Collection, Generator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

from tare import _native
from tare.core.job import Job, run_job, stderr_is_terminal
from tare.core.values import assign, choose
from tare.errors import TareError
from tare.llm.answer import Answer, Completion, Piece, cancel_all, follow
from tare.llm.chain import Call, Chain, fill
from tare.llm.options import engine_options, make_request, resolve_model
from tare.llm.prefix import Prefix
from tare.llm.quality import Quality, encode_for_both, require_ids
from tare.llm.settings import EngineSettings, GenerationOptions
from tare.text import has_tokenizer
from tare.text.conversation.reply import Reply, ReplyFormat
from tare.text.conversation.tools import read_tools
from tare.text.stream import TextStream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from tare.text.conversation.format import ChatFormat
    from tare.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
#: A prompt's ids, and for a conversation, the format of the reply.
_Encoded = tuple[Sequence[int], ReplyFormat | None]

_CHAT_INPUTS = ("messages", "tools", "chat_template_kwargs")


class LLM:
    """A loaded model. Any thread may call it, and calls made at the same time share its steps."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        chat_template: str | None = None,
        progress: bool | None = None,
        **settings: Unpack[EngineSettings],
    ) -> None:
        """Loads a folder, a GGUF file or a hub id. `progress` bars are by default on terminals."""
        options = engine_options(**settings)
        self._progress = progress = stderr_is_terminal() if progress is None else progress
        source = resolve_model(model, settings, options, progress=progress)
        if isinstance(source, _native.RandomModel):
            warnings.warn(f"{model} has random weights: its answers mean nothing", stacklevel=2)
        self.folder = folder = source if isinstance(source, Path) else Path(model)
        self._tokenizer: Tokenizer | None = None
        self._chat_template = chat_template

        with Job(lambda watcher: _native.Engine(source, options, watcher)) as loading:
            # The text libraries are imported, and the tokenizer is read, while the weights pack.
            if has_tokenizer(folder):
                import tare.text.conversation.format  # noqa: F401
                from tare.text import tokenizer

                self._tokenizer = tokenizer.Tokenizer(folder)
            self.engine = loading.result("Loading" if progress else None)
        self.info = self.engine.info
        for note in self.info.notes:
            warnings.warn(note, stacklevel=2)

    @property
    def weight_bytes(self) -> int:
        """As held in memory, metadata and padding included."""
        return self.info.weight_bytes

    @property
    def kv_bytes_per_token(self) -> int:
        return self.info.kv_bytes_per_token

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TareError(f"{self.folder}: has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    @cached_property
    def chat_format(self) -> ChatFormat:
        from tare.text.conversation.format import ChatFormat

        return ChatFormat(self.folder, self.tokenizer, self._chat_template, self.info.context)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], **options: Unpack[GenerationOptions]
    ) -> list[Completion]: ...
    def generate(
        self, prompt: Any, **options: Unpack[GenerationOptions]
    ) -> Completion | list[Completion]:
        """Continues text or token ids. A list of prompts runs as a batch, and gives a list."""
        prompt = _plain(prompt)
        is_batch = isinstance(_plain(_first(prompt)), str | list | tuple)
        prompts = [(self._ids(each), None) for each in (prompt if is_batch else [prompt])]
        completions = self._complete(prompts, options)
        return completions if is_batch else completions[0]

    @overload
    def chat(
        self,
        messages: Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[Conversation],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Completion | list[Completion]:
        """The assistant's next message. A list of conversations runs as a batch."""
        is_batch = isinstance(_first(messages), list | tuple)
        conversations = messages if is_batch else [messages]
        prompts = [self._encode_chat(each, tools, chat_template_kwargs) for each in conversations]
        completions = self._complete(prompts, options)
        return completions if is_batch else completions[0]

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generator[Piece, None, None]:
        """Yields the answer to one prompt or conversation. Closing it cancels the request."""
        ids, reply = self._encode(prompt, tools, chat_template_kwargs)
        notifier = _native.Notifier()
        return self._stream(self.submit(ids, options, notifier, reply=reply), notifier)

    def chain(self, calls: Mapping[str, Call]) -> dict[str, Completion]:
        """Makes several named calls, whose prompts may hold {"answer": NAME} among their text.

        A call has a `prompt` or `messages`, and the options of `generate` or `chat`. The results
        are those of making the calls one by one, but prompts are prefilled as they become known.
        """
        notifier = _native.Notifier()
        replies: dict[str, ReplyFormat | None] = {}

        def encode(name: str, call: Call) -> Sequence[int]:
            if "prompt" in call:
                return self._ids(call["prompt"])
            ids, replies[name] = self._encode_chat(*map(call.get, _CHAT_INPUTS))
            return ids

        def submit(name: str, prompt: Sequence[int], is_open: bool) -> Answer:
            call = calls[name]
            inputs = ("prompt",) if "prompt" in call else _CHAT_INPUTS
            options: Any = {key: value for key, value in call.items() if key not in inputs}
            if "messages" in call and name not in replies:  # An open prompt may not encode yet.
                encode(name, fill(call, lambda _: ""))
            reply = replies.get(name)
            return self.submit(prompt, options, notifier, reply=reply, open_prompt=is_open)

        return Chain(calls, encode, submit).run(notifier)

    def save_prefix(
        self,
        prompt: Prompt | Conversation,
        path: str | os.PathLike[str],
        *,
        profile: str = "lossless",
        cache_salt: str | None = None,
        overwrite: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prefix:
        """Prefills a prompt or conversation, and writes its keys and values to a file."""
        ids, _ = self._encode(prompt, tools, chat_template_kwargs)
        tokens, options = make_request(ids, {}).prompt, _native.ExportOptions()
        assign(options, profile=profile, cache_salt=cache_salt)
        save = partial(_native.save_prefix, self.engine, tokens, path, options, overwrite)
        return Prefix.of(run_job(save, "Prefilling", progress=self._progress, in_bytes=False))

    def load_prefix(self, path: str | os.PathLike[str], *, kv_floor: str = "lossless") -> Prefix:
        """Puts a saved prefix in the cache, for requests with its salt and this `kv_floor`."""
        floor = choose(_native.KvProfile, "kv_floor", kv_floor)
        return Prefix.of(_native.load_prefix(self.engine, path, floor))

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The logits that follow each token of the prompt: [tokens, vocabulary]."""
        import numpy as np

        tokens = make_request(self._ids(prompt), {}).prompt
        if len(tokens) > self.info.context:
            raise TareError(
                f"the prompt has {len(tokens)} tokens, but the context holds {self.info.context}"
            )
        logits = np.empty((len(tokens), self.info.vocabulary), np.float32)
        run_job(lambda progress: self.engine.logits(tokens, logits, progress))
        return logits

    def evaluate(
        self,
        text: Prompt,
        *,
        against: LLM | None = None,
        context: int | None = None,
        unscored: int = 1,
        max_tokens: int | None = None,
    ) -> Quality:
        """The perplexity of a text or of token ids, and the divergence from another model.

        It is read in windows of `context` tokens, of which the first `unscored` are not scored.
        """
        if not isinstance(against, LLM | None):
            raise TareError(f"against must be a tare.LLM, not {type(against).__name__}")
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
            raise TareError(f"max_tokens must be at least 1, not {reprlib.repr(max_tokens)}")
        options = _native.EvalOptions()
        assign(options, context=context, unscored=unscored)
        if isinstance(text, str):
            other = against._tokenizer if against else None
            tokens, options.start_token = encode_for_both(text, max_tokens, self.tokenizer, other)
        else:
            tokens = require_ids(self._ids(text))[:max_tokens]
        reference = against.engine if against else None
        score = partial(_native.evaluate, self.engine, reference, tokens, options)
        return Quality(**run_job(score, "Scoring", progress=self._progress, in_bytes=False))

    def submit(
        self,
        prompt: Sequence[int],
        options: GenerationOptions,
        notifier: _native.Notifier,
        *,
        reply: ReplyFormat | None = None,
        shown: Collection[int] = (),
        **fields: Any,
    ) -> Answer:
        """Queues a request and returns at once, for callers with an event loop of their own.

        Without the `reply` of a conversation, the text continues the prompt. The special tokens
        in `shown` appear in it. `fields` are those of tare::Request.
        """
        request = make_request(prompt, options)
        assign(request, **fields)
        request.notify(notifier)
        if (stop := options.get("stop")) is None:
            stop = self.info.stop_strings if self._tokenizer else ()
        text = None
        if self._tokenizer or stop:
            if reply is None:
                text = TextStream(self.tokenizer, stop, continues_text=True, shown=shown)
            else:
                text = Reply(self.tokenizer, reply, stop, shown)
            request.token_limit = min(self.tokenizer.size, self.info.vocabulary)
            # The engine has read the end tokens of the model's other two files.
            end = self.tokenizer.id_of("eos_token")
            if end is not None and end < self.info.vocabulary and not request.ignore_eos:
                request.stop_tokens = [*request.stop_tokens, end]
        unprinted = {*request.stop_tokens, *([] if request.ignore_eos else self.info.end_tokens)}
        return Answer(self.engine.submit(request), text, unprinted)

    def _encode(
        self,
        prompt: Prompt | Conversation,
        tools: Sequence[Mapping[str, Any]] | None,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> _Encoded:
        if isinstance(_first(prompt), Mapping):
            return self._encode_chat(prompt, tools, chat_template_kwargs)
        if tools or chat_template_kwargs:
            raise TareError("tools and chat_template_kwargs need a conversation, not a raw prompt")
        return self._ids(prompt), None

    def _encode_chat(self, messages: Any, tools: Any, variables: Any) -> _Encoded:
        # If the template's syntax for calls is unknown, they stay in the text for the caller.
        syntax = self.chat_format.dialect.syntax
        prompt = self.chat_format.prompt(messages, read_tools(tools), variables, syntax)
        return prompt.tokens, prompt.reply

    def _ids(self, prompt: Any) -> Sequence[int]:
        if isinstance(prompt, bytes | bytearray):
            raise TareError("a prompt is text or token ids, not bytes")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, limit=self.info.context)
        return cast(Sequence[int], _plain(prompt))

    def _complete(
        self, prompts: Sequence[_Encoded], options: GenerationOptions
    ) -> list[Completion]:
        notifier = _native.Notifier()
        answers: list[Answer] = []
        try:
            for prompt, reply in prompts:
                answers.append(
                    self.submit(prompt, options, notifier, reply=reply, group=id(notifier))
                )
            for _ in follow(answers, notifier):
                pass
        finally:
            cancel_all(answers)
        return [answer.completion() for answer in answers]

    def _stream(self, answer: Answer, notifier: _native.Notifier) -> Generator[Piece, None, None]:
        """A method, so that the engine lives as long as the stream."""
        yield from follow([answer], notifier)


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else None
