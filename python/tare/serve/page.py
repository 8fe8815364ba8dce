"""The chat page: the files of `static`, as one response."""

import base64
import hashlib
import re
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler

# With trusted types required, the browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)
_REFERENCES = {
    "style": r'<link rel="stylesheet" href="(.+?)">',
    "script": r'<script src="(.+?)"></script>',
}


def handler() -> Handler:
    """The page may run its own scripts and style, and nothing else."""
    html, policy = _read("page.html"), _POLICY
    for tag, pattern in _REFERENCES.items():
        policy += f"; {tag}-src"
        for reference in re.finditer(pattern, html):
            source = _read(reference[1])
            html = html.replace(reference[0], f"<{tag}>{source}</{tag}>")
            digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
            policy += f" 'sha256-{digest}'"

    async def handle(_: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": policy}
        return web.Response(text=html, content_type="text/html", headers=headers)

    return handle


def _read(name: str) -> str:
    return (resources.files("tare.serve") / "static" / name).read_text(encoding="utf-8")
