"""A request's bytes to JSON, and that to the struct that declares it."""

import json
import re
import zlib
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec

from tare.errors import first_line
from tare.serve.errors import ApiError
from tare.serve.settings import MAX_BODY_BYTES, MAX_JSON_DEPTH

Declared = TypeVar("Declared", bound=msgspec.Struct)

# Where a request does not declare them, these cannot change an answer.
_HINTS = {
    *("user", "metadata", "store", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("request_id", "inference_geo", "client_metadata", "keep_alive"),
    *("cache_prompt", "id_slot", "timings_per_token", "return_progress"),
}
# Other servers' fields, with the value at which each asks for nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z"), 1),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("use_beam_search", "echo", "background", "top_logprobs"), False),
    **dict.fromkeys(("include_stop_str_in_output", "add_special_tokens"), False),
    **dict.fromkeys(("include_reasoning", "spaces_between_special_tokens"), True),
    "suffix": "",
    "bad_words": [],
    "modalities": ["text"],
}


def read_as(kind: type[Declared], values: Any, path: str = "") -> Declared:
    """A null is the same as no field. An unknown field that might change the answer is refused."""
    if not isinstance(values, dict):
        raise ApiError(f"{path or 'the body'} must be a JSON object", path or None)
    declared = kind.__struct_encode_fields__
    given = {
        name: int(value) if type(value) is float and value.is_integer() else value
        for name, value in values.items()
        if value is not None
        and (name in declared or (name not in _HINTS and _NEUTRAL.get(name) != value))
    }
    try:
        return msgspec.convert(given, kind)
    except (msgspec.ValidationError, OverflowError) as error:
        raise _invalid(str(error), path) from None
    except UnicodeEncodeError:
        raise ApiError("a name or a choice in the body is not valid UTF-8") from None


def refuse(param: str, why: str, code: str | None = None) -> NoReturn:
    raise ApiError(f"{param} {why}", param, code=code)


def _invalid(message: str, outer: str) -> ApiError:
    """msgspec's message, with the field's path first."""
    why, _, place = message.partition(" - at `")
    path = outer + place.rpartition("$")[2].rstrip("`").removesuffix("[...]")
    code = None
    if found := re.fullmatch("Object (contains unknown|missing required) field `(.*)`", why, re.S):
        path += "." + found[2][:100]
        is_unknown = found[1] == "contains unknown"
        why, code = (
            ("is not supported", "unsupported_parameter") if is_unknown else ("is required", None)
        )
    else:
        why = f"is not valid: {why[0].lower()}{why[1:200]}".replace("`", "").replace(" | null", "")
    path = path.removeprefix(".")
    return ApiError(f"{path or 'the body'} {why}", path or None, code=code)


class Body(NamedTuple):
    data: bytes
    #: Its Content-Encoding.
    encoding: str = "identity"

    def json(self) -> Any:
        return parse_json(self._decoded())

    def _decoded(self) -> bytes:
        if (encoding := self.encoding.lower()) == "identity":
            return self.data
        if encoding not in ("gzip", "deflate"):
            raise ApiError("the Content-Encoding must be gzip or deflate", status=415)
        try:
            either_header = zlib.MAX_WBITS + 32
            data = zlib.decompressobj(either_header).decompress(self.data, MAX_BODY_BYTES + 1)
        except zlib.error as error:
            raise ApiError(f"the body's encoding is broken: {error}") from None
        if len(data) > MAX_BODY_BYTES:
            raise too_large()
        return data


def too_large() -> ApiError:
    return ApiError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)


def parse_json(text: bytes | str) -> Any:
    too_deep = ApiError(f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {first_line(error)}") from None
    level: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return value
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it has no {name}")
