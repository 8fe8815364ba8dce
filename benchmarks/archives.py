"""Tare's archives beside ZipNN and zstd, on safetensors files of one floating-point type.

    pip install zipnn zstandard
    python benchmarks/archives.py FILE... [--threads 1 2] [--repeats 5] [--folder DIR]

The programs take turns, every result is checked, and each time is a median. Outputs go to new
memory, or with --folder from file to file, until the disk has them. ZipNN is given the tensors
alone, and is not charged for the header.

A virtual machine may hand its free memory back to the host within seconds, and touching that again
can cost more than decoding does. So unless --cold is given, memory is touched and freed just
before each program's turn.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard

import tare
from tare import _native
from tare.archive import pack_bytes, unpack_bytes
from tare.archive.options import archive_options

# ZipNN decorates two functions of its lossy mode with this, which later versions of PyTorch lack.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function
import zipnn

Step = Callable[[Any], Any]


@dataclass
class Program:
    name: str
    original: bytes
    pack: Step
    unpack: Step
    size: int = 0
    packing: list[float] = field(default_factory=list)
    unpacking: list[float] = field(default_factory=list)


def programs_for(file: Path, threads: int, with_zstd: bool) -> list[Program]:
    whole = file.read_bytes()
    tensors = whole[8 + int.from_bytes(whole[:8], "little") :]
    with tare.safe_open(file) as opened:
        dtype = opened.get_slice(opened.keys()[0]).get_dtype()
    dtype = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}[dtype]
    peer = zipnn.ZipNN(input_format="byte", bytearray_dtype=dtype, threads=threads)
    zstd = zstandard.ZstdCompressor(level=1, threads=threads if threads > 1 else 0)
    programs = [
        Program(
            "Tare",
            whole,
            lambda data: pack_bytes(data, threads=threads),
            lambda data: unpack_bytes(data, threads=threads),
        ),
        Program("ZipNN", tensors, peer.compress, peer.decompress),
    ]
    return programs + [Program("zstd -1", whole, zstd.compress, zstandard.decompress)] * with_zstd


def timed(times: list[float], step: Callable[..., Any], *arguments: Any) -> Any:
    start = time.perf_counter()
    result = step(*arguments)
    times.append(time.perf_counter() - start)
    return result


def run_in_memory(program: Program) -> None:
    # ZipNN rearranges its input in place.
    packed = timed(program.packing, program.pack, bytearray(program.original))
    restored = timed(program.unpacking, program.unpack, packed)
    assert len(restored) == len(program.original), program.name
    assert program.original.startswith(restored), program.name
    program.size = len(packed)


def through_files(step: Step) -> Callable[[Path, Path], None]:
    def convert(source: Path, destination: Path) -> None:
        with destination.open("wb") as out:
            out.write(step(source.read_bytes()))
            out.flush()
            os.fsync(out.fileno())

    return convert


def run_on_files(program: Program, folder: Path, threads: int) -> None:
    def own(command: Callable[..., Any]) -> Callable[[Path, Path], Any]:
        return lambda *paths: command(*paths, archive_options(threads=threads), _native.Progress())

    pack, unpack = through_files(program.pack), through_files(program.unpack)
    if program.name == "Tare":
        pack, unpack = own(_native.pack), own(_native.unpack)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        source, packed, restored = (Path(work, name) for name in ("source", "packed", "restored"))
        source.write_bytes(program.original)
        os.sync()
        timed(program.packing, pack, source, packed)
        timed(program.unpacking, unpack, packed, restored)
        assert restored.read_bytes() == program.original, program.name
        program.size = packed.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, os.cpu_count()])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="time from file to file, in this folder")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--no-zstd", action="store_true")
    options = parser.parse_args()

    print("| File | Threads | Program | Bytes | Size | Pack, GB/s | Unpack, GB/s |")
    print("|---|---|---|---|---|---|---|")
    for file in options.files:
        size = file.stat().st_size
        for threads in options.threads:
            programs = programs_for(file, threads, not options.no_zstd)
            for program in programs * options.repeats:
                if not options.cold:
                    np.ones(4 * size, np.uint8)
                if options.folder:
                    run_on_files(program, options.folder, threads)
                else:
                    run_in_memory(program)
            for program in programs:
                pack, unpack = map(statistics.median, (program.packing, program.unpacking))
                print(
                    f"| {file.stem} | {threads} | {program.name} | {program.size:,} "
                    f"| {program.size / size:.2%} | {size / pack / 1e9:.2f} "
                    f"| {size / unpack / 1e9:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
