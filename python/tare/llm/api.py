"""tare.LLM: the engine, with a model's tokenizer and chat template around it."""

from __future__ import annotations

import os
import reprlib
import warnings
from collections.abc import Collection, Generator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tare import _native
from tare.core.job import Job, run_job, stderr_is_terminal
from tare.core.values import assign, choose
from tare.errors import TareError, naming
from tare.llm.answer import Answer, Completion, Piece, cancel_all, follow
from tare.llm.calls import MAX_N, Call, for_choice, ids_of, plain, prepare
from tare.llm.chain import Chain, fill
from tare.llm.embedding import PassageEncoder, Text, check_dimensions, shortened
from tare.llm.options import engine_options, make_request, resolve_model
from tare.llm.prefix import Prefix
from tare.llm.quality import Quality, encode_for_both, require_ids
from tare.llm.settings import CallOptions, ChatOptions, EngineSettings, GenerationOptions
from tare.text import has_tokenizer
from tare.text.conversation.reply import Reply, ReplyFormat
from tare.text.images import without_images
from tare.text.stream import TextStream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from tare.llm.guide import Compiler, Guide
    from tare.text.conversation.format import ChatFormat
    from tare.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

_TEXTS_AT_ONCE = 4096
_TOKENS_WITHOUT_THREAD = 128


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
    def takes_images(self) -> bool:
        return self.info.image_token >= 0

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TareError(f"{self.folder}: has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    @cached_property
    def chat_format(self) -> ChatFormat:
        from tare.text.conversation.format import ChatFormat
        from tare.text.image_processors import ImageInput, processor_for

        info = self.info
        takes = ImageInput(info.image_token, info.image_cell, info.image_side)
        images = processor_for(self.folder, self.tokenizer, takes)
        return ChatFormat(self.folder, self.tokenizer, self._chat_template, info.context, images)

    @cached_property
    def guide_compiler(self) -> Compiler:
        from tare.llm.guide import Compiler

        return Compiler(self.tokenizer, self.info.end_tokens)

    @cached_property
    def passage_encoder(self) -> PassageEncoder:
        return PassageEncoder(self.folder, self._tokenizer, self.info.context)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: None = None, **options: Unpack[CallOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt | Call], *, n: None = None, **options: Unpack[CallOptions]
    ) -> list[Completion]: ...
    @overload
    def generate(self, prompt: Any, *, n: int, **options: Unpack[CallOptions]) -> list[Any]: ...
    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[CallOptions]) -> Any:
        """Continues text or token ids. A list of prompts runs as a batch, and gives a list.

        In a batch, {"prompt": ..., OPTION: ...} has options of its own. With `n`, each prompt gives
        a list of so many answers.
        """
        prompt = plain(prompt)
        is_batch = isinstance(plain(_first(prompt)), str | list | tuple | Mapping)
        return self._complete("prompt", prompt, is_batch, {**options, "n": n})

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Conversation, *, n: None = None, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[Conversation | Call],
        *,
        n: None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @overload
    def chat(self, messages: Any, *, n: int, **options: Unpack[ChatOptions]) -> list[Any]: ...
    def chat(self, messages: Any, *, n: int | None = None, **options: Unpack[ChatOptions]) -> Any:
        """The assistant's next message. A list of conversations is a batch, as in `generate`."""
        first = _first(messages)
        is_batch = isinstance(first, list | tuple) or (
            isinstance(first, Mapping) and "messages" in first
        )
        return self._complete("messages", messages, is_batch, {**options, "n": n})

    def stream(
        self, prompt: Prompt | Conversation, **options: Unpack[ChatOptions]
    ) -> Generator[Piece, None, None]:
        """Yields the answer to one prompt or conversation. Closing it cancels the request."""
        call = prepare(self, {**options, **_as_call(prompt)}, {})
        notifier = _native.Notifier()
        answer = self.submit(
            call.tokens, call.options, notifier, reply=call.reply, guide=call.guide
        )
        return self._stream(answer, notifier)

    def embed(
        self,
        texts: str | Sequence[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int = False,
        lora: str | None = None,
        priority: int | None = None,
    ) -> NDArray[np.float32]:
        """[texts, width], pooled and normalised as the model declares. One string gives [width].

        `prompt`, or the model's own of that name, goes before each text. A text that is too long is
        refused, unless `truncate` cuts it to the context, or to so many tokens.
        """
        self.require_task("embed")
        check_dimensions(dimensions, self.info.embedding_width)
        instruction = self.passage_encoder.instruction(prompt, prompt_name)
        batch = [texts] if isinstance(texts, str) else _listed(texts, "texts")
        rows = self._pool(batch, instruction, truncate, lora=lora, priority=priority)
        if dimensions is not None:
            for row in rows:
                row[:dimensions] = shortened(row.tolist(), dimensions)
            rows = rows[:, :dimensions].copy()
        return rows[0] if isinstance(texts, str) else rows

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool | int = False,
        lora: str | None = None,
        priority: int | None = None,
    ) -> NDArray[np.float32]:
        """A score for each document, in their order. The higher, the better it fits the query."""
        self.require_task("rerank")
        pairs = [(query, document) for document in _listed(documents, "documents")]
        if not all(isinstance(text, str) for pair in pairs for text in pair):
            raise TareError("the query and each document must be a string")
        instruction = self.passage_encoder.instruction()
        return self._pool(pairs, instruction, truncate, lora=lora, priority=priority)[:, 0]

    def require_task(self, task: str) -> None:
        if (own := self.info.task.name) != task:
            advice = '; load it with task="embed"' if task == "embed" else ""
            raise TareError(f"the model was loaded to {own}, and not to {task}{advice}")

    def chain(self, calls: Mapping[str, Call]) -> dict[str, Completion]:
        """Makes several named calls, whose prompts may hold {"answer": NAME} among their text.

        A call has a `prompt` or `messages`, and the options of `generate` or `chat`. The results
        are those of making the calls one by one, but prompts are prefilled as they become known.
        """
        notifier = _native.Notifier()
        guides: dict[str, Guide] = {}

        def submit(name: str, prompt: Sequence[int], is_open: bool) -> Answer:
            call = prepare(self, fill(calls[name], lambda _: ""), guides)
            return self.submit(
                prompt,
                call.options,
                notifier,
                reply=call.reply,
                guide=call.guide,
                open_prompt=is_open,
            )

        return Chain(calls, lambda _, call: prepare(self, call).tokens, submit).run(notifier)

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
        call = {**_as_call(prompt), "tools": tools, "chat_template_kwargs": chat_template_kwargs}
        ids = without_images(prepare(self, call).tokens, "a saved prefix")
        tokens, options = make_request(ids, {}).prompt, _native.ExportOptions()
        assign(options, profile=profile, cache_salt=cache_salt)
        save = partial(_native.save_prefix, self.engine, tokens, path, options, overwrite)
        return Prefix.of(run_job(save, "Prefilling", progress=self._progress, in_bytes=False))

    def load_prefix(self, path: str | os.PathLike[str], *, kv_floor: str = "lossless") -> Prefix:
        """Puts a saved prefix in the cache, for requests with its salt and this `kv_floor`."""
        floor = choose(_native.KvProfile, "kv_floor", kv_floor)
        return Prefix.of(_native.load_prefix(self.engine, path, floor))

    def logits(
        self, prompt: Prompt | Conversation, *, lora: str | None = None
    ) -> NDArray[np.float32]:
        """The logits that follow each token of a prompt or conversation: [tokens, vocabulary].

        With images, only the tokens after the last have any.
        """
        import numpy as np

        request = make_request(prepare(self, _as_call(prompt)).tokens, {"lora": lora})
        tokens = request.prompt
        if len(tokens) > self.info.context:
            raise TareError(
                f"the prompt has {len(tokens)} tokens, but the context holds {self.info.context}"
            )
        rows = tokens[::-1].index(self.info.image_token) if request.image_count else len(tokens)
        logits = np.empty((rows, self.info.vocabulary), np.float32)
        run_job(partial(self.engine.logits, tokens, logits, lora=lora or "", images_of=request))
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
            tokens = require_ids(ids_of(self, text))[:max_tokens]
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
        guide: Guide | None = None,
        shown: Collection[int] = (),
        **fields: Any,
    ) -> Answer:
        """Queues a request and returns at once, for callers with an event loop of their own.

        Without the `reply` of a conversation, the text continues the prompt. The special tokens
        in `shown` appear in it. `fields` are those of tare::Request.
        """
        self.require_task("generate")
        request = make_request(prompt, options)
        assign(request, **{"masked": guide is not None} | fields)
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
            for token in [end, *(reply.end_tokens if reply else ())]:
                if token is not None and token < self.info.vocabulary and not request.ignore_eos:
                    request.stop_tokens = [*request.stop_tokens, token]
        unprinted = {*request.stop_tokens, *([] if request.ignore_eos else self.info.end_tokens)}
        return Answer(self.engine.submit(request), text, unprinted, guide)

    def _complete(self, key: str, given: Any, is_batch: bool, options: Call) -> Any:
        """Every prompt is read before the first is submitted, so a bad one costs no work."""
        guides: dict[str, Guide] = {}
        calls = []
        for number, each in enumerate(given if is_batch else [given]):
            call = {**options, **(each if is_batch and isinstance(each, Mapping) else {key: each})}
            with naming(name := f"prompt {number}: " if is_batch else ""):
                if key not in call:
                    raise TareError(f'a dictionary in a batch needs the key "{key}"')
                if (n := call.pop("n")) is not None and not (isinstance(n, int) and 0 < n <= MAX_N):
                    raise TareError(f"n must be from 1 to {MAX_N}, not {reprlib.repr(n)}")
                calls.append((name, n, prepare(self, call, guides)))

        notifier = _native.Notifier()
        answers: list[Answer] = []
        try:
            for name, n, ready in calls:
                submit = partial(
                    self.submit, reply=ready.reply, guide=ready.guide, group=id(notifier)
                )
                for index in range(n or 1):
                    with naming(name):
                        answers.append(
                            submit(ready.tokens, for_choice(ready.options, index), notifier)
                        )
                    answers[-1].name = name
            for _ in follow(answers, notifier):
                pass
        finally:
            cancel_all(answers)
        done = map(Answer.scored_completion, answers)
        results = [next(done) if n is None else list(islice(done, n)) for _, n, _ in calls]
        return results if is_batch else results[0]

    def _pool(
        self, texts: Sequence[Text], instruction: str, truncate: bool | int, **options: Any
    ) -> NDArray[np.float32]:
        import numpy as np

        encode, requests = self.passage_encoder.encode, []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            passages = encode(texts[first : first + _TEXTS_AT_ONCE], instruction, truncate, first)
            requests += [passage.request(**options) for passage in passages]
        rows = np.empty((len(texts), self.info.embedding_width), np.float32)
        run = partial(self.engine.embed, requests, rows)
        # Another thread lets Ctrl-C in, but takes long to start beside one short text.
        if len(texts) == 1 and len(passages[0].prompt) <= _TOKENS_WITHOUT_THREAD:
            run(_native.Progress())
        else:
            run_job(run)
        return rows

    def _stream(self, answer: Answer, notifier: _native.Notifier) -> Generator[Piece, None, None]:
        """A method, so that the engine lives as long as the stream."""
        yield from follow([answer], notifier)


def _as_call(prompt: Prompt | Conversation) -> Call:
    return {"messages" if isinstance(_first(prompt), Mapping) else "prompt": prompt}


def _listed(values: Any, name: str) -> Sequence[Any]:
    if not isinstance(values := plain(values), list | tuple):
        raise TareError(f"{name} must be a list, not {reprlib.repr(values)}")
    return values


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else None
