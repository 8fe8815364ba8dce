"""The routes, and what happens around every request."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from tare.serve import lookups, page, respond
from tare.serve.endpoints import ENDPOINTS
from tare.serve.errors import ApiError
from tare.serve.guard import Guard, is_preflight
from tare.serve.kv import KvEndpoints
from tare.serve.service import Service
from tare.serve.settings import MAX_BODY_BYTES


def make_app(service: Service, guard: Guard) -> web.Application:
    @web.middleware
    async def around(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            guard.check(request)
            response = web.Response(status=204) if is_preflight(request) else await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            routes = [
                f"{route.method} {route.resource.canonical}"
                for route in app.router.routes()
                if route.resource and route.method != "HEAD"
            ]
            asked = f"{request.method} {request.path[:100]!r}"
            why = f"there is no {asked}; there are {', '.join(routes)}"
            response = respond.refusal(ApiError(why, status=error.status), request.path)
        except Exception as error:
            response = respond.refusal(error, request.path)
        service.metrics.responses.labels(response.status).inc()
        return response

    def bound(endpoint: Callable[..., Awaitable[web.StreamResponse]], *arguments: Any) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            return await endpoint(request, service, *arguments)

        return handle

    app = web.Application(middlewares=[around], client_max_size=MAX_BODY_BYTES + 1)
    app.on_response_prepare.append(guard.add_headers)
    for path, endpoint in ENDPOINTS.items():
        app.router.add_post(path, bound(respond.answer, endpoint))
    for (method, path), lookup in lookups.LOOKUPS.items():
        # A model's name may have slashes.
        app.add_routes([web.route(method, path.replace("{id}", "{id:.+}"), bound(lookup))])
    app.router.add_get("/", page.handler())
    if service.settings.serves_kv:
        KvEndpoints(service).add_to(app)
    return app
