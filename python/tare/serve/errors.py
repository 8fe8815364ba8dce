"""Failures, as OpenAI's and Anthropic's clients expect them."""

import sys
from typing import Any

from tare.core.worker import WorkerFaultError
from tare.errors import ContextError, TareError
from tare.text.conversation.messages import FieldError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPICS_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_STATUS_OF_KIND = {"input": 400, "device": 500, "system": 503}
_MAX_MESSAGE_CHARACTERS = 2000


class ApiError(TareError):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self, path: str = "") -> dict[str, Any]:
        """In the form that the clients of that path read."""
        message = str(self)[:_MAX_MESSAGE_CHARACTERS]
        if path.startswith("/v1/messages"):
            usual = "api_error" if self.status >= 500 else "invalid_request_error"
            kind = _ANTHROPICS_TYPES.get(self.status, usual)
            return {"type": "error", "error": {"type": kind, "message": message}}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": message, "param": self.param, "code": self.code}
        body = {"error": {**fields, "type": _TYPES.get(self.status, usual)}}
        # In a stream of responses it is an event like the others.
        return {"type": "error", **fields, **body} if path.startswith("/v1/responses") else body


def as_api_error(error: Exception) -> ApiError:
    """Any other exception than a TareError is a bug in Tare, and is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, FieldError):
        return ApiError(str(error), error.path)
    if isinstance(error, TareError):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return ApiError(str(error), status=_STATUS_OF_KIND[error.kind], code=code)
    fault = error if isinstance(error, WorkerFaultError) else WorkerFaultError.of(error)
    print(f"tare: internal error: {fault}", file=sys.stderr, flush=True)
    return ApiError("internal error; the server's log says where", status=500)


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503)
