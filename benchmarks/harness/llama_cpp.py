"""llama.cpp, from the source folder that $LLAMA_CPP names, as README.md builds it."""

import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.inputs import cached
from harness.processes import THREADS, json_from, run


def is_present() -> bool:
    if "LLAMA_CPP" not in os.environ:
        print("LLAMA_CPP is not set, so Tare is measured alone.", file=sys.stderr)
    return "LLAMA_CPP" in os.environ


def program(name: str) -> Path:
    return Path(os.environ["LLAMA_CPP"], "build", "bin", f"llama-{name}")


def gguf_of(folder: Path) -> Path:
    """The same weights, in BF16. A GGUF file is itself."""
    if folder.is_file():
        return folder
    convert = (sys.executable, Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py"), folder)
    return cached("bf16.gguf", lambda to: run(*convert, "--outtype=bf16", "--outfile", to), folder)


def quantised(gguf: Path, name: str, *flags: object) -> Path:
    command = (program("quantize"), *flags, gguf)
    return cached(f"{name}.gguf", lambda to: run(*command, to, name), gguf, *flags)


def bench(gguf: Path, *flags: object, repeats: int = 1) -> Any:
    """The report of llama-bench, on flags that describe one test."""
    common = ("-m", gguf, "-o", "json", "-r", repeats, "-t", THREADS)
    [report] = json_from([program("bench"), *common, *flags])
    return report


def decode(gguf: Path, prompt_tokens: int, tokens: int, flash: int) -> dict[str, float]:
    report = bench(gguf, "-fa", flash, "-p", 0, "-n", tokens, "-d", prompt_tokens)
    return {"decode": report["avg_ts"], "bits": bits_in(report)}


def prefill_and_decode(gguf: Path, prompt_tokens: int, tokens: int, flash: int) -> dict[str, float]:
    prefill = bench(gguf, "-fa", flash, "-p", prompt_tokens, "-n", 0)["avg_ts"]
    return {"prefill": prefill, **decode(gguf, prompt_tokens, tokens, flash)}


def bits_in(report: Any) -> float:
    return float(8 * report["model_size"] / report["model_n_params"])


@contextmanager
def server(gguf: Path, slots: int, context: int) -> Iterator[str]:
    """Gives the URL of llama-server. Flash attention is on, which was faster at every load."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [program("server"), "-m", gguf, "--host", host, "--port", port, "-fa", "on"]
    command += ["-t", THREADS, "-tb", THREADS, "-np", slots, "-c", slots * context]
    command += ["--cache-ram", 0]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(host, port):
                if process.poll() is not None:
                    sys.exit(f"{' '.join(map(str, command))} ended with status {process.poll()}")
                time.sleep(0.1)
            yield f"http://{host}:{port}"
        finally:
            process.terminate()


def _is_healthy(host: str, port: int) -> bool:
    with suppress(ConnectionError), closing(http.client.HTTPConnection(host, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
