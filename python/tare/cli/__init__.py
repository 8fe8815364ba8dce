"""The `tare` command. Results go to stdout; progress and messages to stderr."""

import io
import os
import sys
import warnings
from typing import Annotated, NoReturn

import typer

import tare
from tare.cli import archive, bench, convert, diagnose, inspect, planning, run, serve
from tare.cli.eval import evaluate
from tare.cli.output import say
from tare.errors import TareError, first_line

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(serve.serve)
app.command("eval")(evaluate)
app.command()(archive.pack)
app.command()(archive.unpack)
app.command()(archive.verify)
app.command()(convert.convert)
app.command()(inspect.inspect)
app.command()(planning.explain)
app.command()(planning.tune)
app.command()(diagnose.diagnose)
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run large models from losslessly packed weights."""
    if version:
        print(f"tare {tare.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail("Missing command, such as run or serve.")


def main() -> NoReturn:
    warnings.showwarning = lambda message, *_, **__: say(f"tare: {first_line(message)}")
    # The hub's client logs each retry, and then raises the error that we report.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(prog_name="tare", standalone_mode=False)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        status = _report(error)
    sys.exit(status)


def _report(error: Exception) -> int:
    """Prints a failure's line, and returns the exit status."""
    if isinstance(error, OSError) and error.filename is None:
        # Output that could not be written would fail again, noisily, as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # Versions of typer differ in where its exceptions' classes come from.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", "tare")
        say(f"tare: {error.format_message().rstrip('.')}; see `{command} --help`")
        return 2
    if isinstance(error, MemoryError):
        say("tare: out of memory")
    elif isinstance(error, TareError | OSError):
        if not isinstance(error, BrokenPipeError):
            say(f"tare: {error}")
    else:
        say(f"tare: internal error: {type(error).__name__}: {first_line(error)}")
    return 1
