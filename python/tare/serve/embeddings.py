"""/v1/embeddings and /v1/rerank: a vector for each text, or a score for each document."""

import base64
import secrets
from array import array
from collections.abc import Iterable, Iterator, Sequence

from tare import _native
from tare.errors import TareError
from tare.llm.embedding import Text, check_dimensions, shortened
from tare.serve.body import refuse
from tare.serve.model import Model, Models
from tare.serve.requests import EmbeddingRequest, Json, Pooled, RerankRequest
from tare.serve.responders import Plan, Responder
from tare.serve.sampling import prompts_in
from tare.serve.settings import MAX_TEXTS

_TEXTS_AT_ONCE = 64
_LIGHT_VALUES = 1 << 14


class PoolingResponder(Responder):
    """Only a few of its texts are in the queue at once, so a long list takes no one's slots."""

    def __init__(
        self, model: Model, asked: Pooled, texts: Sequence[Text], instruction: str
    ) -> None:
        super().__init__()
        kept = asked.truncate_prompt_tokens
        truncate = True if kept == -1 else kept or asked.truncate
        self._model, self._priority = model, asked.urgency
        self._passages = model.llm.passage_encoder.encode(texts, instruction, truncate)
        self._rows = [array("f") for _ in texts]
        self._numbers: dict[int, int] = {}  # Of the texts, by their requests' ids.
        self.plan = Plan(answers=max(min(len(texts), _TEXTS_AT_ONCE, model.settings.capacity), 1))
        self.is_light = len(texts) * model.llm.info.embedding_width <= _LIGHT_VALUES

    def start(self, notifier: _native.Notifier) -> Iterator[None]:
        for _ in range(self.plan.answers):
            self._submit_next()
            yield

    def read(self, key: int) -> Iterable[Json]:
        if (output := self.running[key].poll()) is None:
            return ()
        del self.running[key]
        if output.error:
            raise TareError(f"text {self._numbers[key]}: {output.error}", output.error_kind.name)
        self._rows[self._numbers[key]].frombytes(output.embedding)
        self._submit_next()
        return ()

    def _submit_next(self) -> None:
        if (number := len(self._numbers)) < len(self._passages):
            request = self._passages[number].request(lora=self._model.lora, priority=self._priority)
            generation = self._model.llm.engine.submit(request)
            self.running[generation.id], self._numbers[generation.id] = generation, number

    def _usage(self) -> Json:
        tokens = sum(len(passage.prompt) for passage in self._passages)
        return {"prompt_tokens": tokens, "total_tokens": tokens}


class EmbeddingResponder(PoolingResponder):
    def __init__(self, models: Models, asked: EmbeddingRequest) -> None:
        model = models.find(asked.model, "embed")
        check_dimensions(asked.dimensions, model.llm.info.embedding_width)
        texts = _checked(prompts_in(asked.input, "input"), "input")
        encoder = model.llm.passage_encoder
        name = asked.prompt_name or (
            asked.input_type if asked.input_type in encoder.prompts else None
        )
        super().__init__(model, asked, texts, encoder.instruction(name=name))
        self._dimensions, self._format = asked.dimensions, asked.encoding_format

    def whole(self) -> Json:
        data = []
        for index, whole in enumerate(self._rows):
            row = shortened(whole, self._dimensions) if self._dimensions else whole
            coded = row.tolist() if self._format == "float" else base64.b64encode(row).decode()
            data.append({"object": "embedding", "index": index, "embedding": coded})
        return {"object": "list", "data": data, "model": self._model.name, "usage": self._usage()}


class RerankResponder(PoolingResponder):
    def __init__(self, models: Models, asked: RerankRequest) -> None:
        model = models.find(asked.model, "rerank")
        documents = [each if isinstance(each, str) else each.text for each in asked.documents]
        pairs = _checked([(asked.query, document) for document in documents], "documents")
        super().__init__(model, asked, pairs, model.llm.passage_encoder.instruction())
        self._documents = documents if asked.return_documents else []
        self._top_n = asked.top_n or None

    def whole(self) -> Json:
        order = sorted(range(len(self._rows)), key=lambda index: -self._rows[index][0])
        results: list[Json] = [
            {"index": at, "relevance_score": self._rows[at][0]} for at in order[: self._top_n]
        ]
        for result in results if self._documents else ():
            result["document"] = {"text": self._documents[result["index"]]}
        head = {"id": f"rerank-{secrets.token_hex(12)}", "model": self._model.name}
        return {**head, "results": results, "usage": self._usage()}


def _checked(texts: Sequence[Text], name: str) -> Sequence[Text]:
    if len(texts) > MAX_TEXTS:
        refuse(name, f"has {len(texts):,} texts, and the limit is {MAX_TEXTS:,}")
    return texts
