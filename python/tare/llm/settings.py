"""Every option of the engine and of a request, declared once.

A field here is a keyword of tare.LLM or of its methods, and sets the native struct's field of the
same name, which also has its default and its choices. None leaves it at that default. A field with
an Option is a flag too, and the first type in its union says how the flag is parsed.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict, get_args

from tare import _native
from tare.core.values import parse_adapters, parse_size


class Option(NamedTuple):
    help: str
    #: The flag, if it is not the option's name with dashes.
    flag: str | None = None
    metavar: str | None = None
    #: The range of a numeric flag.
    least: float = 0
    most: float | None = None
    #: Whether the flag takes counts as vLLM writes them, such as 8k.
    takes_units: bool = False
    #: Makes the native value from the option's name and the user's value.
    parse: Callable[[str, object], object] | None = None
    #: vLLM's name for the same thing.
    vllm: str | None = None
    #: If vLLM's values differ: those that are taken, each with Tare's, and advice for the rest.
    vllm_values: Mapping[str, str | None] = {}
    vllm_advice: str = ""


class EngineSettings(TypedDict, total=False):
    """The model's revision, and the fields of the native EngineOptions and DeviceOptions."""

    revision: Annotated[str | None, Option("A branch, tag or commit of the Hugging Face id.")]
    base: Annotated[
        str | os.PathLike[str] | None, Option("The model whose differences an archive holds.")
    ]
    task: Annotated[
        str,
        Option(
            "What the model is for. auto follows its folder.",
            vllm="runner",
            vllm_values={"auto": None, "generate": "generate", "pooling": "embed"},
            vllm_advice="choose a task: generate, embed or rerank",
        ),
    ]
    lora: Annotated[
        Sequence[str] | Mapping[str, str | os.PathLike[str]] | None,
        Option(
            "A LoRA adapter's folder or id, and the name that chooses it. May be repeated.",
            metavar="NAME=PATH",
            parse=parse_adapters,
            vllm="lora_modules",
        ),
    ]
    device: Annotated[
        str, Option("auto takes a GPU if one can be used.", metavar="[auto|cpu|cuda|cuda:N]")
    ]
    threads: Annotated[int | None, Option("Host threads. By default, one for each core.")]
    weights: Annotated[str, Option("dense turns packing off.")]
    dtype: Annotated[
        str,
        Option(
            "bf16 rounds F32 and F16 weights, to pack them.",
            vllm="dtype",
            vllm_values={"auto": "auto", "bf16": "bf16", "bfloat16": "bf16"},
            vllm_advice="auto runs the checkpoint's own type, F16 and F32 too, "
            "and bfloat16 or bf16 rounds to BF16",
        ),
    ]
    kv: Annotated[
        str,
        Option(
            "The KV cache's format. All but exact lose a little.",
            vllm="kv_cache_dtype",
            vllm_values={"auto": None, "fp8": "fp8", "fp8_e4m3": "fp8"},
            vllm_advice="the cache has the model's own type with auto; "
            "fp8, or kv int4 or pq, make it smaller",
        ),
    ]
    kv_exact_layers: Annotated[
        Sequence[int] | None,
        Option("A layer whose KV cache stays exact. May be repeated.", "--kv-exact-layer"),
    ]
    kv_calibration: Annotated[
        str | os.PathLike[str] | Sequence[int] | None,
        Option("A text to train --kv pq on. By default, the model's own.", metavar="FILE"),
    ]
    draft: Annotated[str, Option("Where speculative decoding gets its draft tokens.")]
    deterministic: Annotated[bool, Option("On a GPU, make results independent of batching.")]
    gpu_memory: Annotated[
        str | int | None,
        Option(
            "Most GPU memory to take, such as 8GiB. Weights past it are offloaded to the CPU.",
            metavar="SIZE",
            parse=parse_size,
        ),
    ]
    max_context: Annotated[
        int | None,
        Option("Most tokens in a prompt and its answer.", takes_units=True, vllm="max_model_len"),
    ]
    max_sequences: Annotated[
        int | None, Option("Answers that run at once.", least=1, vllm="max_num_seqs")
    ]
    step_tokens: Annotated[
        int | None,
        Option("Most prefill tokens in a step.", takes_units=True, vllm="max_num_batched_tokens"),
    ]
    kv_bytes: Annotated[
        int | None, Option("The KV cache's size.", takes_units=True, vllm="kv_cache_memory_bytes")
    ]
    memory_fraction: Annotated[
        float | None,
        Option("Share of free memory for weights and KV.", most=1, vllm="gpu_memory_utilization"),
    ]
    prefix_cache: Annotated[bool, Option("Reuse prompts' pages.", vllm="enable_prefix_caching")]
    ranks: _native.Transport | None
    rank_timeout: float | None


class GenerationOptions(TypedDict, total=False):
    """Sampling options that are absent or None come from the model's generation_config.json."""

    max_tokens: Annotated[int | None, Option("Most tokens in an answer.")]
    min_tokens: int | None
    temperature: Annotated[float | None, Option("0 is greedy.")]
    top_k: Annotated[int | None, Option("Keep this many tokens; 0 keeps all.", least=-1)]
    top_p: Annotated[float | None, Option("Keep this much probability.", most=1)]
    min_p: Annotated[float | None, Option("Drop tokens under this share of the likeliest.", most=1)]
    repetition_penalty: Annotated[float | None, Option("1 is none.")]
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    seed: Annotated[int | None, Option("Makes the answer repeatable.")]
    stop: Annotated[Sequence[str] | str | None, Option("End before this text. May be repeated.")]
    stop_tokens: Sequence[int] | None
    ignore_eos: bool | None
    cache_salt: str | None
    kv_floor: str | None
    lora: str | None
    priority: int | None
    logprobs: int | None
    prompt_logprobs: int | None


class CallOptions(GenerationOptions, total=False):
    """Those, and what tare.LLM's methods settle before they submit a request."""

    truncate_prompt_tokens: int | None
    schema: Any
    response_format: Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None


class ChatOptions(CallOptions, total=False):
    """Those, and what only a conversation has."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Any
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    continue_final_message: bool | None


def _records(table: type) -> dict[str, tuple[Any, Option]]:
    """The type and the Option of each field that has one."""
    fields = {name: get_args(hint) for name, hint in table.__annotations__.items()}
    return {name: (of[0], of[-1]) for name, of in fields.items() if of and type(of[-1]) is Option}


ENGINE_OPTIONS = _records(EngineSettings)
GENERATION_OPTIONS = _records(GenerationOptions)
