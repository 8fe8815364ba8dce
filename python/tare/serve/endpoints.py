"""The paths that take a body, and the OpenAPI document that follows from their declarations."""

from typing import Any, NamedTuple

import msgspec

from tare import _native
from tare.serve import conversions, embeddings, messages, requests, responses
from tare.serve.chains import ChainResponder
from tare.serve.chat import ChatTask
from tare.serve.completions import CompletionTask
from tare.serve.model import Models
from tare.serve.requests import Json
from tare.serve.responders import Reader, Responder, TaskResponder


class Endpoint(NamedTuple):
    summary: str
    reader: Reader[Responder]
    #: What follows the last event of a stream.
    ending: bytes = b"data: [DONE]\n\n"


def _chat(models: Models, asked: requests.ChatRequest) -> Responder:
    return TaskResponder(ChatTask(models.find(asked.model, "generate"), asked))


def _complete(models: Models, asked: requests.CompletionRequest) -> Responder:
    return TaskResponder(CompletionTask(models.find(asked.model, "generate"), asked))


_RERANK = Endpoint(
    "Score documents against a query", Reader(requests.RerankRequest, embeddings.RerankResponder)
)

ENDPOINTS = {
    "/v1/chat/completions": Endpoint("Answer a conversation", Reader(requests.ChatRequest, _chat)),
    "/v1/completions": Endpoint("Continue a text", Reader(requests.CompletionRequest, _complete)),
    "/v1/responses": Endpoint(
        "Answer in the form of OpenAI's Responses API",
        Reader(responses.ResponseRequest, responses.ResponseResponder),
        b"",
    ),
    "/v1/messages": Endpoint(
        "Answer in the form of Anthropic's Messages API",
        Reader(messages.MessagesRequest, messages.MessageResponder),
        b"",
    ),
    "/v1/messages/count_tokens": Endpoint(
        "Count the tokens of such a request", Reader(messages.CountRequest, messages.count_tokens)
    ),
    "/v1/embeddings": Endpoint(
        "Embed texts", Reader(requests.EmbeddingRequest, embeddings.EmbeddingResponder)
    ),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/v1/chains": Endpoint(
        "Make calls that use each other's answers", Reader(requests.ChainRequest, ChainResponder)
    ),
    "/tokenize": Endpoint(
        "Turn text into token ids", Reader(requests.TokenizeRequest, conversions.tokenize)
    ),
    "/detokenize": Endpoint(
        "Turn token ids into text", Reader(requests.DetokenizeRequest, conversions.detokenize)
    ),
}


def openapi(others: dict[tuple[str, str], str]) -> Json:
    """`others` has a summary for each method and path that takes no body."""
    schemas, components = msgspec.json.schema_components(
        [endpoint.reader.declared for endpoint in ENDPOINTS.values()],
        ref_template="#/components/schemas/{name}",
    )
    outcomes = {"200": {"description": "The result"}, "default": {"description": "An error"}}
    paths: dict[str, Any] = {}
    for (path, endpoint), schema in zip(ENDPOINTS.items(), schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {
            "post": {"summary": endpoint.summary, "requestBody": body, "responses": outcomes}
        }
    for (method, path), summary in others.items():
        operation: Json = {"summary": summary, "responses": outcomes}
        if "{id}" in path:
            operation["parameters"] = [
                {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
            ]
        paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tare", "version": _native.version},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}, {}],
    }
