"""Fetches a model's configuration, tokenizer and safetensors: never pickles or code."""

import errno
import functools
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, model_info
from huggingface_hub.utils.tqdm import tqdm

from tare.errors import TareError, first_line
from tare.hub.cache import (
    CONFIG,
    USUAL_FILES,
    Snapshot,
    cache_folder,
    describes_model,
    weight_files,
)

_ANSWER_SECONDS = 10
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class HubUnreachableError(TareError):
    """The hub did not say what the model consists of."""


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def download(hub_id: str, *, progress: bool) -> Path:
    """Completes the model's snapshot in the cache, and returns its folder."""
    try:
        listing = _list_files(hub_id)
        return _fetch_files(hub_id, listing, progress)
    except TareError:
        raise
    except errors.GatedRepoError as error:
        raise TareError(
            f"{hub_id}: the model is gated; accept its terms at {constants.ENDPOINT}/{hub_id} "
            "and set HF_TOKEN to your access token"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise TareError(
            f"{hub_id}: no such folder, and no such model at {constants.ENDPOINT} "
            "(for a private one, set HF_TOKEN)"
        ) from error
    except Exception as error:  # The hub's HTTP libraries share no base class.
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            raise TareError(f"{cache_folder()}: cannot store {hub_id}: {error.strerror}") from error
        raise TareError(f"{hub_id}: the download failed: {first_line(error)}") from error


def _list_files(hub_id: str) -> set[str]:
    # This call is not retried, as downloads are for minutes, so a dead network shows at once.
    try:
        info = model_info(hub_id, timeout=_ANSWER_SECONDS)
    except errors.RepositoryNotFoundError:
        raise
    except Exception as error:
        if isinstance(error, errors.OfflineModeIsEnabled):
            cause = "HF_HUB_OFFLINE is set"
        elif isinstance(error, errors.HfHubHTTPError):
            cause = f"{constants.ENDPOINT} answers with HTTP status {error.response.status_code}"
        else:
            cause = f"{constants.ENDPOINT} cannot be reached: {first_line(error)}"
        raise HubUnreachableError(
            f"{hub_id}: not a folder or a cached model, and {cause}"
        ) from error
    return {file.rfilename for file in info.siblings or ()}


def _fetch_files(hub_id: str, listing: set[str], progress: bool) -> Path:
    if CONFIG not in listing:
        raise TareError(f"{hub_id}: has no {CONFIG}, so it is not a model in Hugging Face's format")

    fetch = functools.partial(hf_hub_download, hub_id, cache_dir=cache_folder(), tqdm_class=_NoBar)
    snapshot = Snapshot(Path(fetch(CONFIG)).parent)
    commit = snapshot.folder.name
    for name in sorted(filter(describes_model, listing)):
        fetch(name, revision=commit)
    for name in set(USUAL_FILES) - listing:
        snapshot.mark_absent(name)

    # Weights come last, so that a snapshot that has them has everything.
    weights = weight_files(snapshot.folder)
    if absent := [name for name in weights if name not in listing]:
        raise TareError(f"{hub_id}: has no {absent[0]}; Tare reads weights from safetensors only")
    for name in weights:
        fetch(name, revision=commit, tqdm_class=None if progress else _NoBar)
    return snapshot.folder
