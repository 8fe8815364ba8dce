"""What several test files use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tare
from tare import _native
from tare.archive.options import archive_options

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_CONFIG = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
EMULATOR = Path(_native.__file__).resolve().parents[1] / "tests/emulator/lib"
TARE = [sys.executable, "-m", "tare"]


def update_json(path, **changes):
    """None removes a key."""
    merged = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


def run(*command, env=(), **options):
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | dict(env),
        capture_output=True,
        text=True,
        timeout=1500,
        **options,
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def on_emulator(model, options, expression):
    """The array that an expression in `llm` gives, for a model on the CUDA emulator."""
    if not (EMULATOR / "libtare.so").exists():
        pytest.skip("needs the build that `make test` makes")
    loaded = f"tare.LLM({str(model)!r}, device='cuda', max_sequences=4, threads=1, **{options!r})"
    code = f"import tare, numpy; llm = {loaded}; print(numpy.array({expression}).tolist())"
    return json.loads(output_of(sys.executable, "-c", code, env={"LD_LIBRARY_PATH": str(EMULATOR)}))


def tree(folder):
    """The bytes of each file in a folder, by its path."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def pack(source, destination, **options):
    return _native.pack(source, destination, archive_options(**options), _native.Progress())


def unpack(source, destination, **options):
    return _native.unpack(source, destination, archive_options(**options), _native.Progress())


def verify(path, **options):
    return _native.verify(path, archive_options(**options), _native.Progress())


def convert(source, destination, **options):
    """To int8, with no calibration."""
    tare.convert(source, destination, "int8", calibration_tokens=0, held_out_tokens=0, **options)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}
