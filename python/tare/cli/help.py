"""--help. Lines break only between words and between choices, so every name stays whole.

Typer's own tables cut names short in a narrow terminal, and its plain text breaks them at hyphens.
Its versions differ in where commands and contexts get their classes, so those are `Any` here.
"""

import inspect
import re
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

_WIDEST = 100
_WIDEST_NAME = 26  # A longer one has a line to itself.
# A word with the spaces after it, one item of a list, or a short note such as [default: 64].
_PIECE = re.compile(r"(?:\[[^\[\]|]{1,36}\]|[^\s|,]|,(?=\d{3}\b))+[|,]?\s*|[|,]\s*")


def use_plain_help(command: Any) -> None:
    """For the command and all those under it."""
    command.format_help = partial(_format_help, command)
    for each in getattr(command, "commands", {}).values():
        use_plain_help(each)


def _format_help(command: Any, context: Any, formatter: Any) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    usage = " ".join(["Usage:", context.command_path, *command.collect_usage_pieces(context)])
    lines = _wrap(usage, width)
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        lines += ["", *_wrap(paragraph, width)]

    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for title, name, text in _entries(command, context):
        sections.setdefault(title, []).append((name, text))
    names = [name for rows in sections.values() for name, _ in rows]
    indent = 4 + min(max(map(len, names)), _WIDEST_NAME, width // 3)
    for title, rows in sections.items():
        lines += ["", f"{title}:"] if rows else []
        for name, text in rows:
            lines += _row(name, text, indent, width)
    formatter.write("\n".join(lines))


def _entries(command: Any, context: Any) -> Iterator[tuple[str, str, str]]:
    """Each argument, flag or command that is not hidden: its section, its name and its help."""
    for parameter in command.get_params(context):
        if record := parameter.get_help_record(context):
            name, text = record
            usual = f"{parameter.param_type_name.capitalize()}s"
            yield getattr(parameter, "rich_help_panel", None) or usual, _tidy(name), text
    for name, each in getattr(command, "commands", {}).items():
        if not each.hidden:
            yield "Commands", name, each.help.partition("\n\n")[0]


def _tidy(name: str) -> str:
    """Typer names Python's types: a switch takes no value, and a repeated flag takes one."""
    return re.sub(r" <bool>| range(?=>)|(?<=<)list\[(\w+)\]", r"\1", name)


def _row(name: str, text: str, indent: int, width: int) -> list[str]:
    first, *more = _wrap(name, width - 6)
    names = [f"  {first}", *(f"      {line}" for line in more)]
    texts = [" " * indent + line for line in _wrap(text, width - indent)]
    if texts and len(names[-1]) + 2 <= indent:
        last = names.pop()
        texts[0] = last + texts[0][len(last) :]
    return names + texts


def _wrap(text: str, width: int) -> list[str]:
    lines: list[str] = []
    for piece in _PIECE.findall(" ".join(text.split())):
        if lines and len(lines[-1] + piece.rstrip()) <= width:
            lines[-1] += piece
        else:
            lines.append(piece)
    return [line.rstrip() for line in lines]
