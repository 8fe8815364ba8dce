"""Failures, as OpenAI's clients expect them."""

import sys
import traceback
from typing import Any

from aiohttp import web

from tare.errors import TareError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(TareError):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> web.Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return web.json_response(self.body(), status=self.status, headers=headers.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    """A TareError is the request's fault. What is neither that nor HTTP's is ours, and logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TareError):
        return ApiError(str(error))
    if isinstance(error, web.HTTPException):
        return ApiError(error.reason, status=error.status)
    # Its message could quote a prompt.
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = f"internal error: {type(error).__name__}"
    print(f"tare: {message} at {place.filename}:{place.lineno}", file=sys.stderr, flush=True)
    return ApiError(message, status=500)
