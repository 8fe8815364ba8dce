"""The commands of `tare`."""

from typing import Annotated

import typer

import tare
from tare.cli import (
    archive,
    batch,
    bench,
    check,
    convert,
    diagnose,
    hub,
    inspect,
    planning,
    probe,
    run,
    serve,
    simulate,
)
from tare.cli.eval import evaluate
from tare.cli.help import use_plain_help
from tare.llm.vllm_names import VLLM_NAMES

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(serve.serve)
app.command()(batch.batch)
app.command()(hub.pull)
app.command("list")(hub.list_models)
app.command("eval")(evaluate)
app.command()(archive.pack)
app.command()(archive.unpack)
app.command()(archive.verify)
app.command()(convert.convert)
app.command()(inspect.inspect)
app.command()(planning.explain)
app.command()(planning.tune)
app.command()(probe.probe)
app.command()(diagnose.diagnose)
app.command()(simulate.simulate)
app.command()(check.check)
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


def _with_dashes(argument: str) -> str:
    """vLLM takes its flags with underscores too."""
    flag, equals, value = argument.partition("=")
    is_vllms = flag.startswith("--") and flag[2:] in VLLM_NAMES
    return flag.replace("_", "-") + equals + value if is_vllms else argument


def invoke(arguments: list[str]) -> int:
    """Returns the exit status. Calling `app` would have typer catch Ctrl-C and closed pipes."""
    command = typer.main.get_command(app)
    use_plain_help(command)
    try:
        with command.make_context("tare", list(map(_with_dashes, arguments))) as context:
            command.invoke(context)
    except typer.Exit as end:
        return end.exit_code
    return 0
