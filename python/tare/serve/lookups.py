"""The endpoints that take no body."""

import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tare.serve.endpoints import openapi
from tare.serve.errors import ApiError
from tare.serve.model import Model
from tare.serve.requests import Json
from tare.serve.service import Service

_STARTED = int(time.time())


async def health(_: web.Request, service: Service) -> web.Response:
    """Ask whether the server takes requests"""
    if service.failure or service.draining:
        why = "the server has failed" if service.failure else "the server is shutting down"
        raise ApiError(why, status=503)
    return web.json_response({"status": "ok"})


async def metrics(request: web.Request, service: Service) -> web.Response:
    """Get metrics for Prometheus"""
    if not service.keys.caller(request.headers).is_first:
        raise ApiError(
            "the metrics tell of every key's requests, so they need the first", status=403
        )
    text = generate_latest(service.metrics.registry)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def models(_: web.Request, service: Service) -> web.Response:
    """List the models and adapters"""
    cards = [_card(each, service) for each in service.models]
    return web.json_response({"object": "list", "data": cards, "has_more": False})


async def model(request: web.Request, service: Service) -> web.Response:
    """Describe one of them"""
    return web.json_response(_card(service.models.find(request.match_info["id"]), service))


async def response(request: web.Request, service: Service) -> web.Response:
    """Get a stored response"""
    stored = service.stores[service.keys.caller(request.headers)].get(request.match_info["id"])
    return web.Response(body=stored.response, content_type="application/json")


async def forget_response(request: web.Request, service: Service) -> web.Response:
    """Delete a stored response"""
    service.stores[service.keys.caller(request.headers)].delete(id := request.match_info["id"])
    return web.json_response({"id": id, "object": "response", "deleted": True})


async def document(_: web.Request, __: Service) -> web.Response:
    """Get this document"""
    return web.json_response(
        openapi({route: each.__doc__ or "" for route, each in LOOKUPS.items()})
    )


#: Their docstrings are their summaries in the OpenAPI document.
LOOKUPS: dict[tuple[str, str], Callable[[web.Request, Service], Awaitable[web.Response]]] = {
    ("GET", "/v1/models"): models,
    ("GET", "/v1/models/{id}"): model,
    ("GET", "/v1/responses/{id}"): response,
    ("DELETE", "/v1/responses/{id}"): forget_response,
    ("GET", "/health"): health,
    ("GET", "/metrics"): metrics,
    ("GET", "/openapi.json"): document,
}


def _card(model: Model, service: Service) -> Json:
    """With the fields of both OpenAI's clients and Anthropic's."""
    info = model.llm.info
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tare",
        "type": "model",
        "display_name": model.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
        "task": model.task,
        "input_modalities": ["text", *["image"] * model.llm.takes_images],
        "parent": model.lora and service.settings.names[0],
        "max_model_len": info.context,
        "weight_bytes": info.weight_bytes,
        "dense_bytes": info.dense_bytes,
    }
