"""A batch's input, and the journal of its answers, from which a run that was killed resumes.

The output appears only when it is whole, in the order of the input.
"""

import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tare.errors import TareError
from tare.serve.requests import Json
from tare.serve.settings import MAX_BODY_BYTES


@dataclass
class Tally:
    requests: int = 0
    #: Those that an earlier run had answered.
    resumed: int = 0
    done: int = 0
    failed: int = 0


class Journal:
    """Its first line names the run. Each other has a number, 1 for a failure, and the result."""

    def __init__(self, source: Path, output: Path, settings: str, *, force: bool) -> None:
        """`settings` stands for all else that the answers depend on."""
        self.source, self._output, self._force = source, output, force
        self.path = output.with_name(output.name + ".partial")
        if not source.is_file():
            raise TareError(f"{source}: no such file, or a pipe; a batch is read twice")
        if any(path.exists() and path.samefile(source) for path in (output, self.path)):
            raise TareError(f"{output} would replace the input")
        self._check_output()
        self.tally, digest = Tally(), hashlib.sha256(settings.encode(errors="surrogateescape"))
        for number, line in numbered_lines(source):
            digest.update(b"%d %s" % (number, line))
            self.tally.requests += 1
        self._title = f"Tare's journal of batch {digest.hexdigest()}\n".encode()
        #: Where each line's result lies, and its length.
        self.places: dict[int, tuple[int, int]] = {}
        self._file = open(self.path, "a+b", opener=_without_links)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TareError(f"{self.path}: another run is writing it") from None
        self._resume()

    def add(self, number: int, result: Json, *, failed: bool) -> None:
        record = b"%d %d %s\n" % (number, failed, json.dumps(result).encode())
        self._file.write(record)
        self._file.flush()
        self._note(record)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def commit(self) -> None:
        staged = self.path.with_name(f".{self.path.name}.{secrets.token_hex(4)}")
        try:
            with open(staged, "xb") as out:
                for _, (offset, size) in sorted(self.places.items()):
                    out.write(os.pread(self._file.fileno(), size, offset))
                out.flush()
                os.fsync(out.fileno())
            self._check_output()
            staged.replace(self._output)
        finally:
            staged.unlink(missing_ok=True)
        self.path.unlink()

    def close(self) -> None:
        """A journal that has no answer is removed."""
        if not self.places:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _check_output(self) -> None:
        if os.path.lexists(self._output) and not (self._force and self._output.is_file()):
            advice = "; --force replaces it" if self._output.is_file() else ", and is no file"
            raise TareError(f"{self._output} already exists{advice}")

    def _resume(self) -> None:
        self._file.seek(0)
        title = self._file.readline(len(self._title))
        if not self._title.startswith(title) and not self._force:
            raise TareError(
                f"{self.path} is from another input, model or options; --force starts again"
            )
        self._end = len(self._title)
        for record in self._file if title == self._title else ():
            try:
                self._note(record)
            except ValueError:  # It was being written when the run ended.
                break
        self.tally.resumed = self.tally.done
        self._file.truncate(self._end if title == self._title else 0)
        self._file.write(b"" if title == self._title else self._title)

    def _note(self, record: bytes) -> None:
        number, failed, result = record.split(b" ", 2)
        if not result.endswith(b"\n") or b"\0" in result:
            raise ValueError(record)
        self.places[int(number)] = self._end + len(record) - len(result), len(result)
        self._end += len(record)
        self.tally.done += 1
        self.tally.failed += failed == b"1"


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank. Of one that is too long, only enough is kept to show that."""
    with path.open("rb") as file:
        _require_utf8(file, path)
        for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), b""), 1):
            rest = line
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(MAX_BODY_BYTES)
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                yield number, line


def _require_utf8(file: BinaryIO, path: Path) -> None:
    """A file in another encoding is refused whole. A bad byte further on fails only its line."""
    start = file.read(4)
    file.seek(0)
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in start:
        raise TareError(f"{path}: not UTF-8 text (it begins as UTF-16 does)")


def _without_links(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)
