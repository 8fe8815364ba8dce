"""The loaded models by the names that they answer to, and what the server works out about each."""

from collections.abc import Iterator, Sequence
from functools import cache

from tare.core.files import read_json
from tare.core.gguf import read_metadata
from tare.errors import TareError
from tare.llm.api import LLM
from tare.serve.errors import ApiError
from tare.serve.settings import MAX_CHARACTERS_PER_TOKEN, Settings


class Model:
    """A model under one of its names, or with one of its adapters."""

    def __init__(self, llm: LLM, settings: Settings, name: str, lora: str | None = None) -> None:
        self.llm, self.settings, self.name, self.lora = llm, settings, name, lora
        self.task = llm.info.task.name
        self.stop_strings = llm.info.stop_strings if llm.has_tokenizer else []
        self.token_bytes = cache(self._token_bytes)
        # OpenAI's default is to sample, but a model's own generation settings take precedence.
        own = read_json(llm.folder / "generation_config.json")
        if sampling := read_metadata(llm.folder, "general.sampling."):
            own = {"temperature": sampling.get("temp")}
        self.temperature: float | None = None
        if own.get("do_sample") is None:
            self.temperature = 1.0 if own.get("temperature") is None else own["temperature"]

    def check_characters(self, count: int, param: str) -> None:
        limit = MAX_CHARACTERS_PER_TOKEN * max(self.llm.info.context, 4096)
        if count > limit:
            message = f"{param} has {count:,} characters, far more than the context holds"
            raise ApiError(message, param, code="context_length_exceeded")

    def check_room(self, prompt_tokens: int, param: str, *, is_answered: bool = True) -> None:
        if prompt_tokens + is_answered > (context := self.llm.info.context):
            message = (
                f"the model's maximum context length is {context} tokens, which is too few for "
                f"a prompt of {prompt_tokens} tokens{' and an answer' * is_answered}"
            )
            raise ApiError(message, param, code="context_length_exceeded")

    def _token_bytes(self, token: int) -> bytes:
        if self.llm.has_tokenizer and token < self.llm.tokenizer.size:
            return self.llm.tokenizer.token_bytes(token)
        return b"token_id:%d" % token


class Models:
    def __init__(self, llms: Sequence[LLM], settings: Settings) -> None:
        """The first has the `names` of the settings, and each other one of the `further_names`."""
        self._takes_any_name = settings.takes_any_name
        self._by_name: dict[str, Model] = {}
        names = [settings.names, *([name] for name in settings.further_names)]
        for llm, own in zip(llms, names, strict=True):
            for name, lora in [
                *((name, None) for name in dict.fromkeys(own)),
                *((name, name) for name in llm.info.adapters),
            ]:
                if name in self._by_name:
                    raise TareError(f"two models or adapters have the name {name!r}")
                self._by_name[name] = Model(llm, settings, name, lora)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._by_name.values())

    def find(self, name: str | None, task: str | None = None) -> Model:
        """Without a name, the first that does the task."""
        able = [model for model in self if task in (None, model.task)]
        model = self._by_name.get(name or "")
        if model is None and able and (not name or self._takes_any_name):
            return able[0]
        if model in able:
            return model
        others = ", ".join(repr(each.name) for each in able[:20]) or "none"
        if name and model is None:
            message = f"the model {name[:200]!r} is not served; those for this path are {others}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        which = f"the model {name!r} cannot" if name else "no model here can"
        raise ApiError(f"{which} {task}; those that can are {others}", "model")
