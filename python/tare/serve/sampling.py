"""The fields that chats and completions share, as the options of tare.LLM."""

from typing import Any, TypeVar

from tare.llm.calls import SEEDS
from tare.llm.settings import GenerationOptions
from tare.serve.body import refuse
from tare.serve.model import Model
from tare.serve.requests import Answered, StructuredOutputs
from tare.serve.settings import MAX_SALT_BYTES
from tare.text.conversation.constraint import Constraint, of_response_format, read_constraint

Value = TypeVar("Value")


def read_options(asked: Answered, model: Model) -> GenerationOptions:
    if (seed := asked.seed) is not None and not -SEEDS // 2 <= seed < SEEDS:
        refuse("seed", "must fit 64 bits")
    if None not in (asked.repeat_penalty, asked.repetition_penalty):
        refuse("repeat_penalty", "is another name for repetition_penalty")
    most = first_of(asked.max_completion_tokens, asked.max_tokens)
    stop = [asked.stop] if isinstance(asked.stop, str) else asked.stop
    return GenerationOptions(
        max_tokens=most and min(most, 2**31 - 1),
        min_tokens=asked.min_tokens,
        temperature=first_of(asked.temperature, model.temperature),
        top_k=asked.top_k,
        top_p=asked.top_p,
        min_p=asked.min_p,
        repetition_penalty=first_of(asked.repetition_penalty, asked.repeat_penalty),
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        logit_bias={int(id): min(max(bias, -100), 100) for id, bias in asked.logit_bias.items()},
        # To vLLM and llama.cpp, -1 is no seed.
        seed=None if seed is None or seed == -1 else seed % SEEDS,
        stop=model.stop_strings if stop is None else list(filter(None, stop)),
        stop_tokens=sorted({*asked.stop_token_ids}),
        ignore_eos=asked.ignore_eos,
        cache_salt=checked_salt(asked.cache_salt, "cache_salt"),
        kv_floor=asked.kv_floor or model.settings.kv_floor,
        lora=model.lora,
        priority=asked.urgency,
    )


def constraint_of(asked: Answered) -> Constraint | None:
    new = asked.structured_outputs or StructuredOutputs()
    return read_constraint(
        of_response_format(asked.response_format),
        Constraint("schema", new.json, "structured_outputs.json"),
        Constraint(
            "schema",
            {"type": "object"} if new.json_object else None,
            "structured_outputs.json_object",
        ),
        Constraint("schema", asked.guided_json, "guided_json"),
        *(
            Constraint(kind, value, path + kind)
            for kind in ("regex", "choice", "grammar")
            for path, value in (
                ("structured_outputs.", getattr(new, kind)),
                ("guided_", getattr(asked, f"guided_{kind}")),
            )
        ),
    )


def checked_salt(salt: str | None, name: str) -> str | None:
    if salt and salt.encode(errors="ignore")[:MAX_SALT_BYTES].decode(errors="ignore") != salt:
        refuse(name, f"must be at most {MAX_SALT_BYTES} bytes of UTF-8")
    return salt


def first_of(*values: Value | None) -> Value | None:
    return next((value for value in values if value is not None), None)


def prompts_in(given: str | list[Any], name: str) -> list[str | list[int]]:
    """OpenAI takes text, token ids, or an array of either."""
    if isinstance(given, str) or all(isinstance(each, int) for each in given):
        return [given]
    if any(isinstance(each, int) for each in given):
        refuse(name, "must be text, token ids, or an array of either")
    return given
