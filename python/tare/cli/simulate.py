"""tare simulate: a training step's time on a cluster that is only described."""

import os
import re
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tare import _native, hub
from tare.cli import flags
from tare.cli.output import describe_bytes, write, write_json, write_table
from tare.cli.plots import Axes, expect_new, line_chart
from tare.core.files import read_json
from tare.core.values import assign
from tare.errors import TareError

_CODECS = "lossless,fp8,int4"
_MOST = 1 << 20


def _speed(text: str) -> float:
    """Bytes a second."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmgt]?)(bit|b)(?:/s)?", str(text), re.I)
    if not found or not float(found[1]) or found[3] == "b":
        raise typer.BadParameter(f"expected a speed such as 400Gbit or 50GB, not {text!r}")
    power = " kmgt".index(found[2].lower() or " ")
    return float(float(found[1]) * 1000**power / (1 if found[3] == "B" else 8))


def _cluster(text: str, **details: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Cluster", **details)


def _link(text: str) -> Any:
    return _cluster(text, parser=_speed, metavar="SPEED")


def _job(text: str, **details: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Job", **details)


def simulate(
    model: Annotated[
        str, typer.Argument(help="A hub id, a folder, a config.json, or a shape such as llama-8b.")
    ],
    gpus: Annotated[int, _cluster("The most GPUs.", min=1, max=_MOST)] = 16384,
    gpus_per_node: Annotated[int, _cluster("GPUs in a node.", min=1, max=_MOST)] = 8,
    tflops: Annotated[float, _cluster("What a GPU achieves in training.")] = 400,
    gpu_link: Annotated[float, _link("From a GPU to its node's others.")] = "450GB",  # type: ignore[assignment]
    node_link: Annotated[float, _link("From a whole node to the others.")] = "400Gbit",  # type: ignore[assignment]
    latency: Annotated[float, _cluster("Microseconds between nodes.", min=0)] = 10,
    message_time: Annotated[float, _cluster("Microseconds to send a message.", min=0)] = 1,
    tokens: Annotated[int, _job("On each GPU in a step.", min=1, max=1 << 40)] = 8192,
    length: Annotated[int, _job("Of a sequence.", min=1, max=1 << 40)] = 4096,
    dtype: Annotated[Literal["bf16", "f32"], _job("Of the gradients.")] = "bf16",
    bucket_mb: Annotated[int, _job("DDP's bucket, in MiB.", min=1, max=_MOST)] = 25,
    fsdp: Annotated[bool, typer.Option("--fsdp", help="Shard the model, in place of DDP.")] = False,
    codec: Annotated[str, typer.Option(help="Codecs to compare, with commas.")] = _CODECS,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where to time them.")] = "cpu",
    codec_speed: Annotated[
        float | None,
        typer.Option(help="Assume this speed instead.", parser=_speed, metavar="SPEED"),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="A new SVG file to draw the times in.")] = None,
    json: flags.Json = False,
) -> None:
    """Predict a training step's time with each codec and algorithm, on a cluster you describe."""
    expect_new(plot)
    shape = _native.model_shape(_config_of(model))
    job, cluster = _native.TrainingJob(shape), _native.Cluster()
    assign(job, tokens=tokens, length=length, bucket_bytes=bucket_mb << 20, is_sharded=fsdp)
    assign(job, gradient_bytes=4 if dtype == "f32" else 2)
    assign(cluster, gpus_per_node=gpus_per_node, flops=tflops * 1e12, latency=latency / 1e6)
    assign(cluster, gpu_bandwidth=gpu_link, node_bandwidth=node_link)
    assign(cluster, message_seconds=message_time / 1e6)
    names = dict.fromkeys(["none", *(name.strip() for name in codec.split(","))])
    codecs = [_native.measure_codec(name, dtype.upper(), _native.Device[device]) for name in names]
    for each in codecs:
        assign(each, encode=codec_speed, decode=codec_speed, add=codec_speed)
    steps = []
    for cluster.gpus in _counts(gpus, gpus_per_node):
        steps += [step for each in codecs for step in _native.simulate(job, cluster, each)]

    source = "assumed" if codec_speed else f"measured on {codecs[0].device}"
    title = f"A prediction, not a measurement, for {model}"
    lines: dict[str, dict[int, float]] = {}
    for step in steps:
        lines.setdefault(f"{step['codec']}, {step['algorithm']}", {})[step["gpus"]] = step[
            "seconds"
        ]
    if json:
        fields = ("name", "share", "encode", "decode", "add")
        speeds = [{field: getattr(each, field) for field in fields} for each in codecs]
        sizes = {"parameters": shape.parameters, "active_parameters": shape.active_parameters}
        report = {"prediction": True, "model": model, **sizes, "codec_speeds": source}
        write_json({**report, "codecs": speeds, "steps": steps})
    else:
        write(f"{title}: {shape.parameters / 1e9:.3g} billion parameters.\n")
        _write_tables(lines, codecs[1:], source, steps[0]["compute_seconds"])
    if plot:
        axes = Axes(str, lambda seconds: f"{seconds:g} s")
        drawing = line_chart(title, {"Step time, by GPUs": lines}, axes, (560, 400))
        _native.write_file(plot, drawing.encode(), False)


def _config_of(model: str) -> str:
    if model in _native.random_model_shapes() and not os.path.exists(model):
        return model
    is_file = model.endswith(".json")
    path = Path(model) if is_file else hub.resolve(model, need=hub.Need.CONFIG) / "config.json"
    if not (config := read_json(path)):
        raise TareError(f"{path}: is missing or empty")
    config.pop("quantization_config", None)
    return dumps(config)


def _counts(most: int, per_node: int) -> list[int]:
    """Powers of two, of GPUs within a node and of nodes beyond it."""
    powers = [1 << power for power in range(most.bit_length())]
    counts = {n for n in powers if 1 < n < per_node} | {n * per_node for n in powers}
    return [*sorted(count for count in counts if 1 < count < most), most]


def _write_tables(
    lines: dict[str, dict[int, float]], codecs: list[_native.CodecSpeed], source: str, alone: float
) -> None:
    counts = sorted({count for line in lines.values() for count in line})
    shown = counts[:: -(len(counts) // 8 + 1)][::-1]
    print(f"\nSeconds a step, of which computing takes {alone:.3g}:\n")
    rows = [
        [name, *(f"{line[count]:.3g}" if count in line else "" for count in shown)]
        for name, line in lines.items()
    ]
    write_table([["GPUs", *map(str, shown)], *rows])
    print(f"\nThe codecs' speeds are {source}:\n")
    speeds = [
        [
            each.name,
            f"{each.share:.0%}",
            *(f"{describe_bytes(s)}/s" for s in (each.encode, each.decode)),
        ]
        for each in codecs
    ]
    write_table([["codec", "bytes", "encoding", "decoding"], *speeds])
