"""A data set's files on the hub. What may pass is tried again, and a refusal is given with the hub's reason."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import tenacity

from cr3.errors import UserError, first_line

T = TypeVar("T")
ATTEMPTS = 6  # with waits of 1, 2, 4, 8 and 16 seconds


def listing(repo: str) -> tuple[str, list[Any]]:
    """Its revision, and its files."""
    problem = f"{repo} is no file or folder here, and the hub did not list it"
    info = retried(lambda: huggingface_hub.HfApi().dataset_info(repo, files_metadata=True), repo, problem)
    return info.sha or "main", info.siblings or []


def download(repo: str, revision: str, name: str, keep: bool, scratch: Path) -> Path:
    """A file that is there already is not fetched again."""
    folder = None if keep else scratch / "download"  # None is the hub's own cache

    def fetch() -> str:
        return huggingface_hub.hf_hub_download(repo, name, repo_type="dataset", revision=revision, local_dir=folder)

    return Path(retried(fetch, repo, f"could not download {name}"))


def retried(request: Callable[[], T], repo: str, problem: str) -> T:
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(),
        retry=tenacity.retry_if_exception(may_pass),
        reraise=True,
    )
    try:
        return retrying(request)
    except Exception as error:  # the hub client's errors have no common base
        response = response_to(error)
        reason = response and (response.headers.get("X-Error-Message") or response.reason_phrase)
        reason = f"{response.status_code}: {reason}" if response else first_line(error)
        mend = "check the network and the disk, then run the same command to continue"
        if response and response.status_code in (401, 403, 404):
            mend = (
                f"check the name; if it is gated, ask for access at huggingface.co/datasets/{repo}, and `hf auth login`"
            )
        raise UserError(f"{problem} ({reason}): {mend}") from error


def may_pass(error: BaseException) -> bool:
    if response := response_to(error):
        return response.status_code in (408, 429) or response.status_code >= 500
    is_ours = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES)
    return isinstance(error, Exception) and not is_ours and not huggingface_hub.constants.HF_HUB_OFFLINE


def response_to(error: BaseException) -> Any:
    """The hub's, if it gave one. Its client wraps some errors in others."""
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)
