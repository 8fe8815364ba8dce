"""One call of tare.LLM: its prompt or conversation and its options, made ready to submit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from tare import _native
from tare.errors import TareError
from tare.llm.options import require_known
from tare.llm.settings import CallOptions, ChatOptions, GenerationOptions
from tare.text.conversation.constraint import Constraint, of_response_format, read_constraint
from tare.text.conversation.messages import FieldError
from tare.text.conversation.reply import ReplyFormat
from tare.text.conversation.tools import read_tools
from tare.text.images import without_images

if TYPE_CHECKING:
    from tare.llm.guide import Compiler, Guide
    from tare.text.conversation.format import ChatFormat
    from tare.text.tokenizer import Tokenizer

#: A `prompt` or `messages`, and options.
Call = Mapping[str, Any]

MAX_N = 128
SEEDS = 2**64
#: Tokenizing a text that will be cut stops only at the limit on characters.
NO_LIMIT = 1 << 40


class Model(Protocol):
    """What a call needs of tare.LLM."""

    info: _native.EngineInfo

    @property
    def tokenizer(self) -> "Tokenizer": ...
    @property
    def chat_format(self) -> "ChatFormat": ...
    @property
    def guide_compiler(self) -> "Compiler": ...


@dataclass(frozen=True)
class Prepared:
    tokens: Sequence[int]
    options: GenerationOptions
    reply: ReplyFormat | None = None
    guide: "Guide | None" = None


def prepare(llm: Model, call: Call, guides: dict[str, "Guide"] | None = None) -> Prepared:
    """Without a cache for `guides`, it compiles none."""
    is_chat = "messages" in call
    given = {name: value for name, value in call.items() if value is not None}
    source = given.pop("messages" if is_chat else "prompt", None)
    for name in () if is_chat else ChatOptions.__annotations__.keys() - CallOptions.__annotations__:
        if given.pop(name, None):
            raise TareError(f"{name} needs a conversation, not a raw prompt")
    require_known(given, ChatOptions.__annotations__)
    own = {name: given[name] for name in given.keys() & GenerationOptions.__annotations__}
    options = cast(GenerationOptions, own)

    kept = given.get("truncate_prompt_tokens")
    limit = llm.info.context if kept is None else NO_LIMIT
    tokens, reply = (
        _encode_chat(llm, source, given, limit) if is_chat else (ids_of(llm, source, limit), None)
    )
    tokens = truncated(tokens, kept, llm.info.context, options.get("max_tokens"))

    constraint = read_constraint(
        of_response_format(given.get("response_format")),
        *(
            Constraint(kind, given.get(kind), kind)
            for kind in ("schema", "regex", "choice", "grammar")
        ),
    )
    binds_calls = "tool_choice" in given and reply and reply.tools and reply.tools.is_guided
    if guides is None or not (constraint or binds_calls):
        return Prepared(tokens, options, reply)
    require_free_ending(options)
    if (key := repr((constraint, reply))) not in guides:
        guides[key] = llm.guide_compiler.compile_on_thread(constraint, reply or ReplyFormat())
    return Prepared(tokens, options, reply, guides[key])


def ids_of(llm: Model, prompt: Any, limit: int | None = None) -> Sequence[int]:
    if isinstance(prompt, bytes | bytearray):
        raise TareError("a prompt is text or token ids, not bytes")
    if isinstance(prompt, str):
        return llm.tokenizer.encode(prompt, limit=limit or llm.info.context)
    return cast(Sequence[int], plain(prompt))


def truncated(
    tokens: Sequence[int], kept: int | None, context: int, max_tokens: int | None
) -> Sequence[int]:
    """The last `kept` tokens. As in vLLM, -1 keeps as many as leave room for the answer."""
    if kept is None:
        return tokens
    if not isinstance(kept, int) or not (kept > 0 or kept == -1):
        raise TareError(f"truncate_prompt_tokens must be -1 or above 0, not {kept!r}")
    answer = max_tokens if max_tokens is not None and max_tokens < context else 1
    if len(tokens) <= (kept := kept if kept > 0 else context - answer):
        return tokens
    return without_images(tokens, "a prompt that truncate_prompt_tokens cuts")[-kept:]


def require_free_ending(options: GenerationOptions) -> None:
    for name in ("min_tokens", "ignore_eos"):
        if options.get(name):
            raise FieldError(
                f"{name} cannot go with a grammar, which decides where the answer ends"
            )


def for_choice(options: GenerationOptions, index: int) -> GenerationOptions:
    """Each of a prompt's `n` answers has the next seed."""
    seed = options.get("seed")
    return (
        {**options, "seed": (seed + index) % SEEDS} if index and isinstance(seed, int) else options
    )


def plain(value: Any) -> Any:
    """Arrays and tensors as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _encode_chat(
    llm: Model, messages: Any, given: Call, limit: int
) -> tuple[list[int], ReplyFormat]:
    form = llm.chat_format
    parallel = given.get("parallel_tool_calls", True)
    prompt = form.prompt(
        messages,
        read_tools(given.get("tools"), given.get("tool_choice", "auto"), parallel=parallel),
        {
            **form.variables_for_effort(given.get("reasoning_effort")),
            **given.get("chat_template_kwargs", {}),
        },
        # If the template's syntax for calls is unknown, they stay in the text for the caller.
        None if "tool_choice" in given else form.dialect.syntax,
        limit,
        continues=given.get("continue_final_message", False),
    )
    return prompt.tokens, prompt.reply
