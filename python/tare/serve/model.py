"""The loaded model, and what the server works out about it once."""

from functools import cache, cached_property
from typing import TYPE_CHECKING

from tare.core.files import read_json
from tare.core.gguf import read_metadata
from tare.llm.api import LLM
from tare.serve.errors import ApiError
from tare.serve.fields import Fields
from tare.serve.sampling import default_temperature
from tare.serve.settings import MAX_CHARACTERS_PER_TOKEN, Settings

if TYPE_CHECKING:
    from tare.serve.grammar import Compiler


class Model:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.settings = llm, settings
        generation = read_json(llm.folder / "generation_config.json")
        if sampling := read_metadata(llm.folder, "general.sampling."):
            generation = {"temperature": sampling.get("temp")}
        self.temperature = default_temperature(generation)
        self.stop_strings = llm.info.stop_strings if llm.has_tokenizer else []
        self.token_bytes = cache(self._token_bytes)

    def name_in(self, fields: Fields) -> str:
        names = self.settings.names
        return self.known(fields.take("model", str) or names[0])

    def known(self, name: str) -> str:
        if name not in self.settings.names:
            message = f"the model {name[:200]!r} is not served; {self.settings.names[0]!r} is"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name

    def check_characters(self, count: int, param: str) -> None:
        limit = MAX_CHARACTERS_PER_TOKEN * max(self.llm.info.context, 4096)
        if count > limit:
            message = f"{param} has {count:,} characters, far more than the context holds"
            raise ApiError(message, param, code="context_length_exceeded")

    def check_room(self, prompt_tokens: int, max_tokens: int | None, param: str) -> None:
        context = self.llm.info.context
        if prompt_tokens + (1 if max_tokens is None else max_tokens) > context:
            answer = "an answer" if max_tokens is None else f"max_tokens of {max_tokens}"
            message = (
                f"the model's maximum context length is {context} tokens, which is too few for "
                f"a prompt of {prompt_tokens} tokens and {answer}"
            )
            raise ApiError(message, param, code="context_length_exceeded")

    @cached_property
    def compiler(self) -> "Compiler":
        """Making it takes about a second."""
        try:
            from tare.serve.grammar import Compiler
        except ImportError as error:
            raise ApiError("response_format and tool_choice need the package llguidance") from error
        return Compiler(self.llm)

    def _token_bytes(self, token: int) -> bytes:
        if self.llm.has_tokenizer and token < self.llm.tokenizer.size:
            return self.llm.tokenizer.token_bytes(token)
        return b"token_id:%d" % token
