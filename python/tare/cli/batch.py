"""tare batch: a file of requests to a file of answers."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from tare import ranks
from tare.cli import flags
from tare.cli.output import say, write_json
from tare.cli.progress import showing_progress
from tare.llm.api import LLM
from tare.llm.options import engine_options
from tare.llm.settings import EngineSettings
from tare.serve.settings import Settings

# With other values of these, the answers that a journal has would not be this run's.
_DECIDING = (
    "revision",
    "base",
    "task",
    "lora",
    "dtype",
    "kv",
    "kv_exact_layers",
    "kv_calibration",
    "max_context",
)


@flags.with_engine_flags()
def batch(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or folder.")],
    source: Annotated[
        Path, typer.Argument(help="Requests in OpenAI's batch format.", metavar="IN")
    ],
    output: Annotated[Path, typer.Argument(help="The file of answers to create.", metavar="OUT")],
    force: Annotated[
        bool, typer.Option("--force", help="Replace that file, or another run's journal.")
    ] = False,
    json: flags.Json = False,
    *,
    engine: EngineSettings,
) -> None:
    """Answer a file of requests. After a kill, the same command resumes."""
    import asyncio

    from tare.serve.batch import run
    from tare.serve.journal import Journal
    from tare.serve.service import Service

    if not ranks.lead_or_follow(model, engine):
        return
    start, deciding = time.perf_counter(), repr([model, *map(engine.get, _DECIDING)])
    with contextlib.closing(Journal(source, output, deciding, force=force)) as journal:
        tally = journal.tally
        if tally.resumed:
            say(f"tare: resuming after {tally.resumed:,} of {tally.requests:,} requests")
        if tally.done < tally.requests:
            llm = LLM(model, **engine)
            # With adapters, a name that is none of theirs may be a mistake.
            settings = Settings([model], takes_any_name=not llm.info.adapters, capacity=1 << 30)
            service, at_once = Service([llm], settings), 2 * engine_options(**engine).max_sequences
            with showing_progress() as show:
                asyncio.run(
                    run(
                        service,
                        journal,
                        at_once,
                        lambda: show("Answering", tally.done, tally.requests),
                    )
                )
        journal.commit()
    if json:
        write_json(
            {
                "requests": tally.requests,
                "failed": tally.failed,
                "resumed": tally.resumed,
                "seconds": time.perf_counter() - start,
            }
        )
    else:
        say(f"Wrote {tally.requests:,} answers to {output}, of which {tally.failed:,} are errors")
