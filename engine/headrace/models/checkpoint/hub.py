"""Downloads from the Hugging Face hub into its cache.

Files are fetched one by one. `snapshot_download` needs a route that mirrors may lack, and without it returns whatever
part of the model another program has left in the cache.
"""

import contextlib
import logging
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

from headrace.base.errors import StartupError, first_line

logger = logging.getLogger(__name__)

_MAX_PARALLEL_DOWNLOADS = 8
# A slow hub is worth a longer wait when the cache has nothing to offer in its place.
_CACHED_TIMEOUT_SECONDS = 5
_UNCACHED_TIMEOUT_SECONDS = 30


def download_matching(model: str, revision: str | None, patterns: list[str], quiet: bool = True) -> Path:
    """Returns the snapshot's folder, which is named after its commit. If the hub does not answer, the cache serves."""
    progress_bars = disable_progress_bars() if quiet else contextlib.nullcontext()
    with _explain_errors(model, revision), progress_bars:
        cached = _cached_snapshot(model, revision, patterns)
        try:
            listing = model_info(model, revision=revision, timeout=_timeout(is_cached=cached is not None))
        except (errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:  # The hub's client passes on its transport's errors.
            return _fall_back_to_cache(model, cached, error)
        commit = str(listing.sha)
        names = filter_repo_objects([file.rfilename for file in listing.siblings or ()], allow_patterns=patterns)
        with ThreadPoolExecutor(_MAX_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(lambda name: hf_hub_download(model, name, revision=commit), names))
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(repo_id=model, repo_type="model")
    if revision != commit:
        _write_ref(cache / "refs" / (revision or constants.DEFAULT_REVISION), commit)
    return cache / "snapshots" / commit


def download_if_present(model: str, commit: str, names: Sequence[str]) -> None:
    """Adds files to a snapshot. It skips a file that the hub says it lacks, and raises for any other failure."""

    def download(name: str) -> None:
        with _explain_errors(model, commit, name):
            try:
                hf_hub_download(model, name, revision=commit)
            except errors.EntryNotFoundError as error:
                if not _is_absence(error):
                    raise

    with ThreadPoolExecutor(_MAX_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download, names))


def _is_absence(error: errors.EntryNotFoundError) -> bool:
    """A mirror's 404 lacks the hub's error code, so the hub's client reports it like a failed connection."""
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    return isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code == HTTPStatus.NOT_FOUND


def hub_answers(model: str) -> bool:
    """Whether the hub describes the model promptly. It is for a caller that could do without a download."""
    try:
        model_info(model, timeout=_timeout(is_cached=True))
    except Exception:  # The hub's client passes on its transport's errors.
        return False
    return True


def _timeout(is_cached: bool) -> float:
    """Users of slow mirrors raise HF_HUB_ETAG_TIMEOUT a great deal. That must not hold up a cached model."""
    if is_cached:
        return _CACHED_TIMEOUT_SECONDS
    return max(_UNCACHED_TIMEOUT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)


def _cached_snapshot(model: str, revision: str | None, patterns: list[str]) -> Path | None:
    with contextlib.suppress(errors.LocalEntryNotFoundError):
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, local_files_only=True))
    return None


def _fall_back_to_cache(model: str, cached: Path | None, failure: Exception) -> Path:
    if cached is None:
        if isinstance(failure, errors.RepositoryNotFoundError):
            raise failure
        raise errors.LocalEntryNotFoundError("the cache has no snapshot") from failure
    if not isinstance(failure, errors.OfflineModeIsEnabled):
        logger.warning("using the cached copy of %s, since the hub request failed (%s)", model, first_line(failure))
    return cached.resolve()


def _write_ref(ref: Path, commit: str) -> None:
    """Points a branch at its commit, so that it can be opened offline.

    huggingface_hub has no public call that does this as well. `hf_hub_download` writes the ref only when it is given
    the branch, which may move between two files. Like `resolve_revision`, it also does so before the files are there,
    so a failed download would hide the complete snapshot that the cache has.

    The cache may be read-only, and other processes may be reading it.
    """
    with contextlib.suppress(OSError):
        ref.parent.mkdir(parents=True, exist_ok=True)
        staged = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
        staged.write_text(commit)
        staged.replace(ref)


@contextlib.contextmanager
def _explain_errors(model: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        cause = "it is gated; accept its license on huggingface.co, then set HF_TOKEN or run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "no folder and no model on the hub has that name; if it is private, set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        reason = first_line(error.__cause__ or error)
        cause = f"{file or 'it'} is not in the local cache, and the hub did not provide it ({reason})"
    except Exception as error:  # The hub's client passes on its transport's errors.
        cause = first_line(error)
    else:
        return
    raise StartupError(f"cannot get the model {model!r}: {cause}")
