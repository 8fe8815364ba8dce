"""Finds a model's chat templates, and renders them in Hugging Face's dialect of Jinja.

A template is a stranger's code. It runs in Jinja's sandbox, and sees only JSON values.
"""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tare.errors import TareError, first_line
from tare.files import read_json, read_text

MAX_TEMPLATE_CHARACTERS = 1 << 20
MAX_OUTPUT_CHARACTERS = 1 << 25


def find_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The model's templates by name. A lone template is called "default"."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files.setdefault("default", folder / "chat_template.jinja")
    if files:
        return {name: read_text(path) for name, path in files.items()}

    found = tokenizer_config.get("chat_template")
    found = found or read_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if not isinstance(found, dict) or not all(isinstance(text, str) for text in found.values()):
        raise TareError(f"{folder}: chat_template is neither text nor a list of named templates")
    return found


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise TareError(f"the chat template has over {MAX_TEMPLATE_CHARACTERS:,} characters")
        try:
            self._compiled = _Sandbox().from_string(source)
        except TemplateSyntaxError as error:
            raise TareError(f"chat template, line {error.lineno}: {first_line(error)}") from error
        except (RecursionError, SyntaxError) as error:
            raise TareError(f"chat template: {first_line(error)}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces, size = [], 0
        try:
            for piece in self._compiled.generate(variables):
                pieces.append(piece)
                size += len(piece)
                _check_size(size)
        except Exception as error:  # A template's expressions can raise anything.
            raise TareError(f"chat template: {first_line(error)}") from error
        return "".join(pieces)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters["tojson"] = _to_json
        functions: dict[str, Callable[..., Any]] = {
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            # Functions in place of Jinja's classes, whose attributes lead into the interpreter.
            "dict": lambda *pairs, **named: dict(*pairs, **named),
            "namespace": lambda *pairs, **named: _PublicNamespace(dict(*pairs, **named)),
        }
        self.globals.update(functions)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):
            if isinstance(value, str | list | tuple) and isinstance(count, int):
                _check_size(len(value) * count)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_size(left.bit_length() * right * 64)
        return super().call_binop(context, operator, left, right)


class _PublicNamespace(Namespace):
    """Python calls attributes such as `__html__` behind the sandbox's back, so none may be set."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        for name, value in values.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks what a trainer should learn. It prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is meant for HTML: it sorts keys and escapes `<` and `'`."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _check_size(size: int) -> None:
    if size > MAX_OUTPUT_CHARACTERS:
        raise TemplateError(f"makes a value of more than {MAX_OUTPUT_CHARACTERS:,} characters")
