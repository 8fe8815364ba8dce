"""tare probe: what a device can do."""

from tare import _native
from tare.cli import flags
from tare.cli.output import say_notes, write_json, write_table
from tare.core.job import run_job
from tare.llm.options import engine_options
from tare.llm.settings import EngineSettings


@flags.with_engine_flags("device", "threads")
def probe(json: flags.Json = False, *, engine: EngineSettings) -> None:
    """Measure a device's bandwidth, latency and arithmetic, and keep them for the cost models."""
    options = engine_options(**engine).device
    report = run_job(lambda _: _native.probe(options), None)
    say_notes(report.pop("notes"))
    if json:
        write_json(report)
        return
    rows = [
        ["device", report["device_description"]],
        ["memory", f"{report['read_bytes_per_second'] / 1e9:.1f} GB/s"],
    ]
    if report["flops"]:
        rows.append(["arithmetic", f"{report['flops'] / 1e9:,.0f} GFLOP/s in F32"])
        rows.append(["launch", f"{report['launch_seconds'] * 1e6:.1f} us"])
    write_table(rows, text_columns=2)
    levels = [
        [
            f"{level['bytes'] >> 10:,} KiB",
            f"{level['bytes_per_second'] / 1e9:.1f}",
            f"{level['latency_seconds'] * 1e9:.1f}",
        ]
        for level in report["levels"]
    ]
    if levels:
        print()
        write_table([["working set", "GB/s", "latency, ns"], *levels], text_columns=0)
