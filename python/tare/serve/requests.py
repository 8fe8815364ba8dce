"""The bodies of OpenAI's endpoints and vLLM's. These declarations are the OpenAPI document too.

The engine checks the ranges that are not checked here.
"""

from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct

from tare.llm.calls import MAX_N
from tare.serve.settings import FLEX_PRIORITY

Json = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Addressed(Strict, kw_only=True):
    model: str | None = None
    priority: (
        Annotated[int, Meta(ge=-(2**31), le=2**31 - 1, description="Lower is more urgent.")] | None
    ) = None
    service_tier: str | None = None

    @property
    def urgency(self) -> int:
        by_tier = {"flex": FLEX_PRIORITY, "priority": -1}.get(self.service_tier or "", 0)
        return by_tier if self.priority is None else self.priority


class StreamOptions(Struct):
    include_usage: bool | None = None


class Streamable(Addressed, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Sampled(Streamable, kw_only=True):
    """What every endpoint that generates takes."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")], float] = {}
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Count] = []
    ignore_eos: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    kv_floor: str | None = None


class StructuredOutputs(Strict, kw_only=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class Answered(Sampled, kw_only=True):
    """What chats and completions share."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    prompt_logprobs: Alternatives | None = None
    response_format: Json | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    return_token_ids: bool = False
    skip_special_tokens: bool = True


class CompletionRequest(Answered, kw_only=True):
    prompt: str | list[Count | str | list[Count]]
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True


class _Role(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]


class Message(_Role, total=False):
    """Other keys are dropped, so a client cannot reach a template's."""

    content: Any
    name: str | None
    refusal: str | None
    reasoning_content: str | None
    reasoning: str | None
    tool_calls: list[Any] | None
    tool_call_id: str | None
    function_call: Json | None
    audio: None


class Templated(Answered, kw_only=True):
    """What goes to the chat template beside the messages."""

    tools: list[Any] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    documents: list[Any] | None = None
    chat_template_kwargs: Json = {}


class ChatRequest(Templated, kw_only=True):
    messages: list[Message]
    logprobs: bool = False
    top_logprobs: Alternatives | None = None


class ChainRequest(Streamable, kw_only=True):
    #: A call's name is repeated in every chunk of a stream.
    calls: dict[Annotated[str, Meta(max_length=1024)], Any]


class TokenizeRequest(Templated, kw_only=True):
    """vLLM's `prompt` or `messages`, or llama.cpp's `content`."""

    prompt: str | None = None
    messages: list[Message] | None = None
    content: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Addressed, kw_only=True):
    tokens: list[Count]


class ExportRequest(Templated, kw_only=True):
    prompt: str | list[Count] | None = None
    messages: list[Message] | None = None
    profile: str = "lossless"
    stream_salt: str | None = None
    held_tokens: Count = 0


class Pooled(Addressed, kw_only=True):
    """A text that is too long is refused, unless one of these asks to cut it."""

    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None


class EmbeddingRequest(Pooled, kw_only=True):
    input: str | list[Count | str | list[Count]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    #: One of the prompts that the model declares. `input_type` is the same, if it declares that.
    prompt_name: str | None = None
    input_type: str | None = None


class Document(Strict):
    text: str


class RerankRequest(Pooled, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Count | None = None
    return_documents: bool = True
