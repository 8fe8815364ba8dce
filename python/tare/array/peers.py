"""Tare's arrays beside SZ3 and ZFP, where those are installed. Every result is checked."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tare.array.stored import compress, decompress


class Program(NamedTuple):
    compress: Callable[[Any, float], Any]  # The values and an absolute bound.
    decompress: Callable[[Any, Any], Any]  # The bytes, and an array of that shape and type.


def programs(threads: int | None) -> dict[str, Program]:
    """The peers have one thread, and their default settings."""
    found = {
        "Tare": Program(
            lambda values, bound: compress(values, abs_error=bound, threads=threads),
            lambda data, _: decompress(data, threads=threads),
        )
    }
    with contextlib.suppress(ImportError):
        import pysz

        def sz3(values: Any, bound: float) -> Any:
            config = pysz.szConfig()
            config.errorBoundMode, config.absErrorBound = pysz.szErrorBoundMode.ABS, bound
            return pysz.sz.compress(values, config)[0]

        found["SZ3"] = Program(
            sz3, lambda data, like: pysz.sz.decompress(data, like.dtype, like.shape)[0]
        )
    with contextlib.suppress(ImportError):
        import zfpy

        found["ZFP"] = Program(
            lambda values, bound: zfpy.compress_numpy(values, tolerance=bound),
            lambda data, _: zfpy.decompress_numpy(data),
        )
    return found


def measure(
    contenders: dict[str, Program], values: Any, bound: float, repeats: int
) -> dict[str, dict[str, float]]:
    """The programs take turns. Speeds are medians, in bytes of values a second."""
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    results: dict[str, dict[str, float]] = {}
    for _ in range(repeats):
        for name, program in contenders.items():
            start = time.perf_counter()
            data = program.compress(values, bound)
            middle = time.perf_counter()
            restored = program.decompress(data, values)
            seconds[name].append((middle - start, time.perf_counter() - middle))
            if name not in results:
                results[name] = {"bytes": len(data), "error": largest_error(values, restored)}
            del data, restored
    for name, result in results.items():
        writing, reading = map(statistics.median, zip(*seconds[name], strict=True))
        result["compress_bytes_per_second"] = values.nbytes / writing
        result["decompress_bytes_per_second"] = values.nbytes / reading
    return results


def largest_error(values: Any, restored: Any) -> float:
    """Among the finite values. It is infinite if one of those came back as something else."""
    finite = np.isfinite(values)
    errors = np.abs(values[finite].astype(np.float64) - restored[finite])
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def made_up_field(edge: int = 192) -> Any:
    """Random waves whose spectrum falls as that of turbulence does."""
    along = np.fft.fftfreq(edge).astype(np.float32) ** 2
    squares = along[:, None, None] + along[:, None] + along[: edge // 2 + 1] + edge**-2
    noise = np.random.default_rng(0).standard_normal((2, *squares.shape), np.float32)
    waves = (noise[0] + 1j * noise[1]) * squares ** (-11 / 12) * np.exp(-40 * squares)
    return np.fft.irfftn(waves).astype(np.float32)
