"""A prompt's keys and values as a file, so that a long document is read once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tare import _native
from tare.job import Job
from tare.options import assign, choose, make_request


@dataclass(frozen=True)
class Prefix:
    """What was saved or loaded."""

    tokens: int
    bytes: int
    #: Of its keys and values before they were coded.
    raw_bytes: int
    profile: str

    @classmethod
    def of(cls, report: _native.PrefixReport) -> "Prefix":
        return cls(report.tokens, report.bytes, report.raw_bytes, report.profile.name)


def export_options(profile: str, cache_salt: str | None) -> _native.ExportOptions:
    options = _native.ExportOptions()
    assign(options, profile=choose(_native.KvProfile, "profile", profile), cache_salt=cache_salt)
    return options


def save(
    engine: _native.Engine,
    prompt: Sequence[int],
    path: str | os.PathLike[str],
    options: _native.ExportOptions,
    *,
    overwrite: bool,
    progress: bool,
) -> Prefix:
    tokens = make_request(prompt, {}).prompt
    with Job(
        lambda watcher: _native.save_prefix(engine, tokens, path, options, overwrite, watcher)
    ) as saving:
        return Prefix.of(saving.result("Reading" if progress else None, in_bytes=False))


def load(engine: _native.Engine, path: str | os.PathLike[str], kv_floor: str) -> Prefix:
    floor = choose(_native.KvProfile, "kv_floor", kv_floor)
    return Prefix.of(_native.load_prefix(engine, path, floor))
