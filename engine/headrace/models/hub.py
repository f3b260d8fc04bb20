"""Downloads from the Hugging Face hub into its cache.

Files are fetched one by one. `snapshot_download` needs a route that mirrors may lack, and without it returns whatever
part of the model another program has left in the cache.
"""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

from headrace.errors import StartupError, first_line

_AT_ONCE = 8


def download_matching(model: str, revision: str | None, patterns: list[str], quiet: bool = True) -> Path:
    """The snapshot's folder, which is named after its commit. If the hub does not answer, the cached one."""
    with _explained(model, revision), disable_progress_bars() if quiet else contextlib.nullcontext():
        try:
            listing = model_info(model, revision=revision)
        except (errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:  # the hub's client passes on its transport's errors
            return _cached(model, revision, patterns, error)
        commit = str(listing.sha)
        names = filter_repo_objects([file.rfilename for file in listing.siblings or ()], allow_patterns=patterns)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda name: hf_hub_download(model, name, revision=commit), names))
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(repo_id=model, repo_type="model")
    if revision != commit:
        _remember(cache / "refs" / (revision or constants.DEFAULT_REVISION), commit)
    return cache / "snapshots" / commit


def download_if_present(model: str, commit: str, names: Sequence[str]) -> None:
    """Adds files to a snapshot. The caller says what it means that one did not come."""

    def download(name: str) -> None:
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(model, name, revision=commit)

    with _explained(model, commit), ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(download, names))


def _cached(model: str, revision: str | None, patterns: list[str], refusal: Exception) -> Path:
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, local_files_only=True))
    except errors.LocalEntryNotFoundError as absence:
        if isinstance(refusal, errors.RepositoryNotFoundError):
            raise refusal from None
        raise absence from refusal


def _remember(ref: Path, commit: str) -> None:
    """Lets the branch be opened offline. The cache may be read-only, and other processes may be reading it."""
    with contextlib.suppress(OSError):
        ref.parent.mkdir(parents=True, exist_ok=True)
        staged = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
        staged.write_text(commit)
        staged.replace(ref)


@contextlib.contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        cause = "it is gated; accept its licence on huggingface.co, then set HF_TOKEN or run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "no folder and no model on the hub has that name; if it is private, set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        cause = f"it is not in the local cache, and the hub did not provide it ({first_line(error.__cause__ or error)})"
    except Exception as error:  # the hub's client passes on its transport's errors
        cause = first_line(error)
    else:
        return
    raise StartupError(f"cannot get the model {model!r}: {cause}")
