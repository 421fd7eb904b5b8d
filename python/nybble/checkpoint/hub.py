"""Repositories of the Hugging Face hub, and their local cache.

Files are asked for one by one and by name, so that a mirror need not list them. The cache also records which names a
commit lacks. A name that it knows nothing about is what tells a download that was cut off from one that is complete.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)

from nybble._checks import one_line

# The root of the errors of the client's HTTP library, which is httpx in version 1 and httpx2 in version 2.
_HTTP_ERROR: type[Exception] = next(base for base in errors.HfHubHTTPError.__mro__ if base.__name__ == "HTTPError")


class Snapshot:
    """The files of one commit. `folder` is their place in the cache."""

    def __init__(self, repo: str, folder: Path, refusal: Exception | None = None) -> None:
        self._repo, self.folder, self._refusal = repo, folder, refusal

    @classmethod
    def latest(cls, repo: str, names: Sequence[str]) -> "Snapshot | None":
        """The main branch, with the first of `names` that it has. None if it has none of them."""
        for name in names:
            try:
                found = _exists(repo, name, None)
            except (ConnectionError, ValueError) as error:
                if folder := cached_folder(repo, names):
                    return cls(repo, folder, error)
                raise
            if found:
                return cls(repo, _download(repo, name, None).parents[name.count("/")])
        return None

    def fetch(self, name: str) -> None:
        """Download a file, unless the cache has it or the repository lacks it."""
        if self._is_missing(name):
            _download(self._repo, name, self.folder.name)

    def complete(self, name: str) -> None:
        """As `fetch`, for an optional file: while the hub does not answer, the cache counts as complete."""
        try:
            is_missing = self._is_missing(name)
        except (ConnectionError, ValueError):
            if cached_folder(self._repo, [name]):
                return
            raise
        if is_missing:
            _download(self._repo, name, self.folder.name)

    def _is_missing(self, name: str) -> bool:
        # Where the client notes that a commit lacks a file. It does so for the hub's own 404, but not for a mirror's.
        absence = self.folder.parents[1] / ".no_exist" / self.folder.name / name
        if (self.folder / name).exists() or absence.exists():
            return False
        if self._refusal:  # asking again could bring the weights without the small files that were passed over
            raise self._refusal
        try:
            if _exists(self._repo, name, self.folder.name):
                return True
        except (ConnectionError, ValueError) as error:
            self._refusal = error
            raise
        with suppress(OSError):  # the cache may be read-only
            absence.parent.mkdir(parents=True, exist_ok=True)
            absence.touch()
        return False


def cached(repo: str, name: str) -> Path | None:
    """A file of the main branch, if the cache has it."""
    with _explained(repo):
        path = try_to_load_from_cache(repo, name)
    return Path(path) if isinstance(path, str) else None


def cached_folder(repo: str, names: Sequence[str] = ()) -> Path | None:
    """The main branch in the cache, unless a listing that an earlier download left shows one of `names` missing."""
    with _explained(repo), suppress(errors.LocalEntryNotFoundError):
        return Path(snapshot_download(repo, allow_patterns=list(names), local_files_only=True))
    return None


def listing(repo: str) -> list[str]:
    """The names of the main branch's files; none on a mirror that does not tell."""
    with _explained(repo):
        try:
            return [file.rfilename for file in HfApi().model_info(repo).siblings or ()]
        except errors.HfHubHTTPError as error:
            if _is_plain_404(error):
                return []
            raise


def _exists(repo: str, name: str, commit: str | None) -> bool:
    """Unlike a download, this fails at once without a network."""
    with _explained(repo):
        try:
            get_hf_file_metadata(hf_hub_url(repo, name, revision=commit), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.HfHubHTTPError as error:
            if isinstance(error, errors.RemoteEntryNotFoundError) or _is_plain_404(error):
                return False
            raise
    return True


def _download(repo: str, name: str, commit: str | None) -> Path:
    with _explained(repo):
        return Path(hf_hub_download(repo, name, revision=commit))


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
