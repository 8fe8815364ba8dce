"""Finds a model in the Hugging Face cache, and completes it, through huggingface_hub."""

import contextlib
import errno
import itertools
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from tare import _native
from tare.errors import TareError, first_line
from tare.hub import memo
from tare.hub.memo import Snapshot
from tare.hub.selection import (
    CONFIG,
    DECIDING_FILES,
    INDEX,
    Need,
    has_main_checkpoint,
    main_weights,
    only_gguf,
    usual_files,
    wanted_files,
)

_ANSWER_SECONDS = 10
_RETRIES = {429: 5, 500: 2, 502: 2, 503: 2, 504: 2}  # By HTTP status.
_LONGEST_WAIT_SECONDS = 300  # The hub counts requests over five minutes.
_LARGE_FILES = (".safetensors", ".gguf", ".tare", ".bin", ".pt", ".pth", ".ckpt")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class _UnreachableError(TareError):
    """The hub did not say what the model consists of. The message is the cause alone."""


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str
    need: Need
    progress: bool

    def folder(self, known: Snapshot | None) -> Path:
        """The cache is shared with other programs, which may have fetched any part of a model."""
        with self._translated_errors():
            return self._complete(known)

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except _UnreachableError as error:
            message = f"{self}: not a folder or a cached model, and {error}"
            raise TareError(message, "system") from error
        except TareError:
            raise
        except Exception as error:  # The hub's HTTP libraries share no base class.
            raise self._translate(error) from error

    def __str__(self) -> str:
        return self.id if self.revision == "main" else f"{self.id} at {self.revision}"

    def _complete(self, known: Snapshot | None) -> Path:
        folder = self._cached_folder()
        if folder is None:
            return self._keep(self._download(self.revision, may_wait=True))
        if known and known.folder == folder:
            return folder

        present = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
        listing = self._cached_listing()
        cached = Snapshot(folder, wanted_files(folder, listing or present, self.need))
        if cached.is_whole() and (listing or self._lacks_nothing_usual(folder, present)):
            return self._keep(cached)
        # A model whose weights are here stays at its commit, rather than being fetched anew.
        has_weights = present.issuperset(main_weights(folder, listing or present))
        # Without its modules, an embedding model would be pooled in another way than its own.
        is_usable = present.issuperset(
            [CONFIG, *wanted_files(folder, listing or present, Need.RUN)]
        ) and (bool(listing) or "modules.json" not in {*usual_files(folder)} - present)
        revision = folder.name if has_weights else self.revision
        try:
            return self._keep(self._download(revision, may_wait=not is_usable))
        except (_UnreachableError, errors.RepositoryNotFoundError) as error:
            if not is_usable:
                raise
            if self.need not in (Need.RUN, Need.WEIGHTS):
                note = f"{self}: taking only the cached files: {first_line(error)}"
                warnings.warn(note, stacklevel=1)
            return folder

    def _keep(self, snapshot: Snapshot) -> Path:
        memo.remember(self.id, self.revision, self.need, snapshot)
        return snapshot.folder

    def _cached_folder(self) -> Path | None:
        try:
            folder = hf.snapshot_download(
                self.id, revision=self.revision, local_files_only=True, allow_patterns=[]
            )
        except errors.LocalEntryNotFoundError:
            return None
        return Path(folder)

    def _cached_listing(self) -> set[str]:
        """Empty unless a program has listed the commit's files."""
        try:
            return {file.path for file in hf.get_cached_repo_tree(self.id, revision=self.revision)}
        except errors.CachedRepoTreeNotFoundError:
            return set()

    def _lacks_nothing_usual(self, folder: Path, present: set[str]) -> bool:
        """Whether each file that most models have is in the cache, or known not to exist."""
        if self.need not in (Need.RUN, Need.WEIGHTS):
            return self.need in (Need.CONFIG, Need.ADAPTER)
        return has_main_checkpoint(present) and all(
            hf.try_to_load_from_cache(self.id, name, revision=self.revision) is not None
            for name in usual_files(folder)
        )

    def _download(self, revision: str, *, may_wait: bool) -> Snapshot:
        listing = self._list(revision, may_wait)
        if self.need is not Need.ALL and (name := only_gguf(listing)):
            raise TareError(f"{self}: has GGUF files, such as {name}: name one, as in ID:Q4_K_M")
        first = [name for name in (*DECIDING_FILES, INDEX) if name in listing]
        needs_config = self.need.runs_model or self.need is Need.CONFIG
        if needs_config and listing.isdisjoint(DECIDING_FILES):
            raise TareError(
                f"{self}: has no {CONFIG}, so it is not a model in Hugging Face's format"
            )
        # Fetching a file by a branch's name records the commit, from which the others then come.
        first = first or wanted_files(None, listing, self.need)[:1]
        self._require(first, listing)
        folder = self._fetch(first[0], revision).parents[first[0].count("/")]
        for name in first[1:]:
            self._fetch(name, folder.name)
        if self.need.runs_model:
            try:
                _native.check_config(folder)
            except TareError as error:
                raise TareError(str(error).replace(str(folder), self.id)) from None

        files = wanted_files(folder, listing, self.need)
        self._require(files, listing)
        for name in files:
            self._fetch(name, folder.name)
        if not listing.issuperset(usual_files(folder)):
            # Asking for no files leaves their list in the cache, so the snapshot is seen as whole.
            with contextlib.suppress(Exception):
                hf.snapshot_download(
                    self.id, revision=folder.name, allow_patterns=[], tqdm_class=_NoBar
                )
        return Snapshot(folder, files)

    def _require(self, files: list[str], listing: set[str]) -> None:
        absent = [name for name in files or ["model.safetensors"] if name not in listing]
        if absent:
            raise TareError(f"{self}: has no {absent[0]}; Tare reads weights from safetensors only")

    def _fetch(self, name: str, revision: str) -> Path:
        """huggingface_hub retries it by itself."""
        bar = None if self.progress and name.endswith(_LARGE_FILES) else _NoBar
        return Path(hf.hf_hub_download(self.id, name, revision=revision, tqdm_class=bar))

    def _list(self, revision: str, may_wait: bool) -> set[str]:
        """A busy hub is asked again, but a dead network shows at once."""
        named = None if revision == "main" else revision
        for attempt in itertools.count():
            try:
                info = hf.model_info(self.id, revision=named, timeout=_ANSWER_SECONDS)
                break
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                raise
            except errors.OfflineModeIsEnabled as error:
                raise _UnreachableError("HF_HUB_OFFLINE is set") from error
            except errors.HfHubHTTPError as error:
                status = error.response.status_code
                cause = f"{constants.ENDPOINT} answers with HTTP status {status}"
                seconds = _pause_seconds(error.response.headers, attempt)
                if attempt >= _RETRIES.get(status, 0) or (seconds > 1 and not may_wait):
                    raise _UnreachableError(cause) from error
                if seconds > _ANSWER_SECONDS:
                    warnings.warn(f"{cause}: asking again in {seconds} s", stacklevel=1)
                time.sleep(seconds)
            except Exception as error:
                cause = f"{constants.ENDPOINT} cannot be reached: {first_line(error)}"
                raise _UnreachableError(cause) from error
        return {file.rfilename for file in info.siblings or ()}

    def _translate(self, error: Exception) -> TareError:
        if isinstance(error, errors.GatedRepoError):
            return TareError(
                f"{self.id}: the model is gated; accept its terms at "
                f"{constants.ENDPOINT}/{self.id} and set HF_TOKEN to your access token"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return TareError(
                f"{self.id}: no such folder, and no such model at {constants.ENDPOINT} "
                "(for a private one, set HF_TOKEN)"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return TareError(f"{self.id}: has no revision {self.revision!r}")
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            message = f"{constants.HF_HUB_CACHE}: cannot store {self.id}: {error.strerror}"
            return TareError(message, "system")
        return TareError(f"{self}: the download failed: {first_line(error)}", "system")


def _pause_seconds(headers: Mapping[str, str], attempt: int) -> int:
    """As long as the hub asks for, or else twice as long each time."""
    asked = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", "")) or re.search(
        r"\br=0;\s*t=([0-9]{1,9})", headers.get("RateLimit", "")
    )
    return min(int(asked[1]) if asked else 1 << attempt, _LONGEST_WAIT_SECONDS)
