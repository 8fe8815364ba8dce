"""What becomes of vLLM's options, as flags and as arguments of tare.LLM.

Those that Tare has under another name are declared in `settings`. The rest are listed here.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from tare.errors import TareError
from tare.llm.settings import ENGINE_OPTIONS


class VllmName(NamedTuple):
    #: What to do instead of a value that is not taken. Without it, every value is.
    advice: str = ""
    #: The values that are taken, in lower case, each with what `option` is then set to.
    values: Mapping[str, str | None] = {}
    #: Tare's option for the same thing. Without one, a value that is taken changes nothing.
    option: str | None = None
    #: As a flag, whether it is --name or --no-name, with no value.
    is_switch: bool = False
    short: str | None = None


def _only(*values: str, otherwise: str, **settings: Any) -> VllmName:
    """Tare always does what `values` ask for."""
    return VllmName(otherwise, dict.fromkeys(values), **settings)


_NO_EFFECT = VllmName()
_SWITCH_WITHOUT_EFFECT = VllmName(is_switch=True)
_EDIT_CONFIG = VllmName("edit config.json in a copy of the model's folder")
_OWN_TOKENIZER = "put the tokenizer.json to use in the model's folder"
_SAMPLING = "give sampling options with each request, or edit generation_config.json"
_PROXY = VllmName("put a reverse proxy in front of the server")
_RANKS = "start a process for each rank: `mpirun -n N tare serve MODEL`, or tare.ranks in Python"

VLLM_NAMES = {
    **{
        option.vllm: VllmName(option.vllm_advice, option.vllm_values, name)
        for name, (_, option) in ENGINE_OPTIONS.items()
        if option.vllm
    },
    # `translate` also takes the number of ranks that there are.
    "tensor_parallel_size": VllmName(_RANKS, short="-tp"),
    "pipeline_parallel_size": _only("1", otherwise=f"split tensors: {_RANKS}", short="-pp"),
    "data_parallel_size": _only(
        "1", otherwise="start a server for each replica, behind a load balancer", short="-dp"
    ),
    "quantization": _only(
        *("none", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "moe_wna16"),
        otherwise="leave it out for a quantised checkpoint, or make one with `tare convert`",
        short="-q",
    ),
    "load_format": _only("auto", "safetensors", otherwise="convert the weights to safetensors"),
    "tokenizer_mode": _only("auto", "hf", otherwise=_OWN_TOKENIZER),
    "generation_config": _only("auto", otherwise=_SAMPLING),
    "cpu_offload_gb": _only(
        "0", "0.0", otherwise="weights that do not fit gpu_memory are offloaded by themselves"
    ),
    "seed": VllmName("give a seed with each request"),
    "override_generation_config": VllmName(_SAMPLING),
    "speculative_config": VllmName("choose draft ngram or self; the default drafts where it pays"),
    "kv_transfer_config": VllmName("start the servers with --serve-kv and --prefill-url"),
    "tokenizer": VllmName(_OWN_TOKENIZER),
    "hf_overrides": _EDIT_CONFIG,
    "rope_scaling": _EDIT_CONFIG,
    "download_dir": VllmName("set HF_HUB_CACHE"),
    "hf_token": VllmName("set HF_TOKEN"),
    "default_chat_template_kwargs": VllmName("give chat_template_kwargs with each request"),
    "ssl_keyfile": _PROXY,
    "ssl_certfile": _PROXY,
    "root_path": _PROXY,
    "async_scheduling": _SWITCH_WITHOUT_EFFECT,
    "disable_custom_all_reduce": _SWITCH_WITHOUT_EFFECT,
    "disable_log_requests": _SWITCH_WITHOUT_EFFECT,
    "disable_log_stats": _SWITCH_WITHOUT_EFFECT,
    "enable_chunked_prefill": _SWITCH_WITHOUT_EFFECT,
    "enable_expert_parallel": _SWITCH_WITHOUT_EFFECT,
    "enable_log_requests": _SWITCH_WITHOUT_EFFECT,
    "enable_lora": _SWITCH_WITHOUT_EFFECT,
    "enable_prompt_tokens_details": _SWITCH_WITHOUT_EFFECT,
    "enforce_eager": _SWITCH_WITHOUT_EFFECT,
    "language_model_only": _SWITCH_WITHOUT_EFFECT,
    "trust_remote_code": _SWITCH_WITHOUT_EFFECT,
    "attention_backend": _NO_EFFECT,
    "block_size": _NO_EFFECT,
    "compilation_config": _NO_EFFECT,
    "distributed_executor_backend": _NO_EFFECT,
    "guided_decoding_backend": _NO_EFFECT,
    "limit_mm_per_prompt": _NO_EFFECT,
    "max_loras": _NO_EFFECT,
    "max_lora_rank": _NO_EFFECT,
    "scheduling_policy": _NO_EFFECT,
    "reasoning_parser": _NO_EFFECT,
    "swap_space": _NO_EFFECT,
    "uvicorn_log_level": _NO_EFFECT,
}


def translate(settings: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """The settings under Tare's names. Where both names are given, vLLM's wins.

    `ranks` is the number of processes that share the model.
    """
    own = {name: value for name, value in settings.items() if name not in VLLM_NAMES}
    for name, value in settings.items():
        known = VLLM_NAMES.get(name)
        if known is None or value is None:
            continue
        spelled = str(value).lower().removeprefix("torch.")
        if name == "tensor_parallel_size" and spelled == str(ranks):
            continue
        if known.advice:
            if spelled not in known.values:
                # The value of an option without choices may be a secret, so it is not shown.
                given = f"{name} {value!r}" if known.values or known.short else name
                raise TareError(f"{given} is not taken: {known.advice}")
            value = known.values[spelled]
        elif known.option is None:
            warnings.warn(f"vLLM's {name} has no effect in Tare", stacklevel=4)
        if known.option is not None and value is not None:
            own[known.option] = value
    return own
