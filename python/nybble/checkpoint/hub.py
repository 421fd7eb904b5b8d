"""Repositories of the Hugging Face hub, and their local cache."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download, try_to_load_from_cache

from nybble._checks import one_line

# The root of the errors of the client's HTTP library, which is httpx in version 1 and httpx2 in version 2.
_HTTP_ERROR: type[Exception] = next(base for base in errors.HfHubHTTPError.__mro__ if base.__name__ == "HTTPError")


def cached(repo: str, name: str) -> Path | None:
    """A file of the main branch, if the cache has it."""
    with _explained(repo):
        path = try_to_load_from_cache(repo, name)
    return Path(path) if isinstance(path, str) else None


def snapshot(repo: str, names: Sequence[str]) -> Path:
    """Fetch those of `names` that the repository has, and return their folder in the cache."""
    with _explained(repo):
        if _lacks_listings(repo):
            return _snapshot_by_name(repo, names)
        return Path(snapshot_download(repo, allow_patterns=[glob.escape(name) for name in names]))


def download(repo: str, folder: Path, name: str) -> None:
    """Add a file to a snapshot's folder, from the same commit. A file that the repository lacks stays absent."""
    with _explained(repo):
        _fetch(repo, name, folder.name)


def _lacks_listings(repo: str) -> bool:
    """As some mirrors do. snapshot_download would take that for an outage, and settle for whatever is cached."""
    api = HfApi()
    try:
        next(iter(api.list_repo_tree(repo, revision=api.model_info(repo).sha, recursive=True)), None)
    except (errors.OfflineModeIsEnabled, _HTTP_ERROR) as error:
        return _is_plain_404(error)
    return False


def _snapshot_by_name(repo: str, names: Sequence[str]) -> Path:
    """The first file that is found decides the commit."""
    folder = None
    for name in names:
        if path := _fetch(repo, name, folder.name if folder else None):
            folder = path.parents[name.count("/")]
    if folder is None:
        raise ValueError(f"{repo} has no file {names[0]}, or is not on this mirror of the hub")
    return folder


def _fetch(repo: str, name: str, commit: str | None) -> Path | None:
    try:
        return Path(hf_hub_download(repo, name, revision=commit))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        if _is_plain_404(error.__cause__):
            return None
        raise


def _is_plain_404(error: BaseException | None) -> bool:
    """The hub's own 404 has a header that says what is missing, which makes it a subclass."""
    return type(error) is errors.HfHubHTTPError and error.response.status_code == 404


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """The client's errors run to paragraphs; say which of a few things went wrong."""
    try:
        yield
    except errors.HFValidationError:
        raise ValueError(f"source is {repo!r}, which is neither a folder nor a hub id such as owner/name") from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, _HTTP_ERROR) as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(cause, errors.GatedRepoError):
            raise ValueError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`") from None
        if isinstance(cause, errors.RepositoryNotFoundError):
            raise ValueError(f"source is {repo!r}, which is neither a folder nor a hub model open to you") from None
        if isinstance(cause, errors.HfHubHTTPError):
            answer = one_line(f"{cause.response.status_code} {cause.response.reason_phrase}")
            raise ConnectionError(f"cannot download {repo}: the hub answered {answer}") from error
        raise ConnectionError(f"cannot download {repo}: the hub is out of reach, and the cache lacks it") from error
