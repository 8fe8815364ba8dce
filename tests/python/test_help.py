"""--help, of every command."""

import re

import pytest
import typer
from support import TARE, output_of

from tare.cli.commands import app, invoke


def commands_under(command, path=()):
    yield pytest.param(path, command, id=" ".join(["tare", *path]))
    for name, each in getattr(command, "commands", {}).items():
        yield from commands_under(each, (*path, name))


def words_of(text):
    return set(re.findall(r"[^\s|,;/<>()\[\]]+", text))


@pytest.mark.parametrize("columns", [60, 80])
@pytest.mark.parametrize(("path", "command"), list(commands_under(typer.main.get_command(app))))
def test_help_is_whole(path, command, columns, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert invoke([*path, "--help"]) == 0
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= columns
    assert "…" not in shown

    declared = [command.help]
    for name, each in getattr(command, "commands", {}).items():
        declared += [name, each.help.partition("\n\n")[0]]
    context = typer.Context(command)
    for parameter in command.params:
        # Typer's record has the names, the choices, the help and the default, on one line.
        if record := parameter.get_help_record(context):
            declared += [re.sub(r"<bool>| range>|<list", " ", record[0]), record[1]]
    assert words_of(" ".join(declared)) <= words_of(shown)


def test_help_has_sections_and_hides_vllms_flags():
    shown = output_of(*TARE, "serve", "-h", env={"COLUMNS": "80"})
    assert shown.startswith("Usage: tare serve ")
    assert {"Arguments:", "Access:", "Engine:"} <= set(shown.splitlines())
    assert {"--no-prefix-cache", "--max-num-batched-tokens.", "qwen3_coder"} <= words_of(shown)
    assert "[default: 8000" in shown
    assert "--enforce-eager" not in shown
