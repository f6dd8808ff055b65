"""What a run was made with: the code, the reward's file and the base model's weights.

RUN/code/from-step-N/ records the code that took the run on from step N:

    code.json        the commit, and digests of the source and of the reward's file
    changes.patch    what was not committed, for `git apply`
    reward/          a copy of the reward's file, and of the neighbours that it imports

People publish run folders, so a file that git ignores is never copied.
"""

import hashlib
import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cr3 import SCRIPTS, publishing
from cr3.data.records import read_object
from cr3.folders import Folder, digest_of, numbered
from cr3.imports import imported
from cr3.training.run_folder import CODE

PLAIN_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")


@dataclass(frozen=True)
class Code:
    summary: dict[str, Any]  # for code.json and config.json
    files: dict[str, bytes]


def current_code(reward_files: Sequence[Path] = (), root: Path = SCRIPTS) -> Code:
    """`reward_files` are the reward's own, and then the neighbours that it imports."""
    digests = json.dumps({name: digest_of(root / name) for name in source_files(root)})
    commit = head_commit(root)
    changes = uncommitted_changes(root) if commit else b""
    files = {"changes.patch": changes} if changes else {}
    for file in reward_files:
        if not git(file.parent, "check-ignore", "--", file.name):
            files[f"reward/{file.relative_to(reward_files[0].parent)}"] = file.read_bytes()
    summary = {
        "commit": commit,
        "uncommitted_changes": bool(changes) if commit else None,
        "source_digest": hashlib.sha256(digests.encode()).hexdigest()[:16],
        "reward_digest": " ".join(map(digest_of, reward_files)) or None,
    }
    return Code(summary, files)


def source_files(root: Path) -> list[str]:
    package = root.parent if root.name == "scripts" else root / "cr3"
    files = {*root.glob("*.py"), *package.rglob("*.py")}
    return sorted(os.path.relpath(file, root) for file in files if file.is_file())


def head_commit(root: Path) -> str | None:
    """None unless git tracks this code: an installed package may lie inside some other project's repository."""
    if not git(root, "ls-files", "train.py"):
        return None
    return git(root, "rev-parse", "--verify", "--quiet", "HEAD").decode().strip() or None


def uncommitted_changes(root: Path) -> bytes:
    """To tracked files, and those new files that train.py imports and git does not ignore."""
    patch = git(root, *PLAIN_DIFF, "--relative", "HEAD")
    used = [str(file.relative_to(root)) for file in imported(root / "train.py", root)]
    for name in git(root, "ls-files", "-z", "--others", "--exclude-standard", "--", *used).split(b"\0")[:-1]:
        patch += git(root, *PLAIN_DIFF, "--no-index", "/dev/null", os.fsdecode(name))
    return patch


def git(root: Path, *arguments: str) -> bytes:
    """What it prints, which is nothing if it fails or is not installed."""
    try:
        return subprocess.run(["git", "--no-optional-locks", *arguments], cwd=root, capture_output=True).stdout
    except OSError:
        return b""


def record(code: Code, run: Path, steps_done: int) -> str | None:
    """Store the code, unless the steps so far ran on the same. If they ran on other code, returns a line to say so."""
    was: dict[str, Any] = {}
    for step, path in numbered(run / "code", CODE).items():
        if step <= steps_done:
            was = read_object(path / "code.json")
        else:  # those steps were lost, and will be done again
            Folder(path, publishing.EXPORT).delete()
    if was == code.summary:
        return None

    target = run / "code" / f"{CODE}{steps_done + 1}"
    files = code.files | {"code.json": json.dumps(code.summary, indent=2).encode() + b"\n"}
    with publishing.writing(target) as partial:
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
    changed = differences(was, code.summary)
    if not steps_done or not changed:
        return None
    return f"warning: this run resumes on other code: {'; '.join(changed)}. {target} records it"


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if not was:
        return ["the code of its earlier steps was not recorded"]
    changed = []
    if was.get("source_digest") != now["source_digest"] or was.get("commit") != now["commit"]:
        changed.append(f"it was {name_of(was)}, and is now {name_of(now)}")
    if was.get("reward_digest") != now["reward_digest"]:
        changed.append("the reward's file has changed, or one that it imports")
    return changed


def name_of(summary: dict[str, Any]) -> str:
    """
    >>> name_of({"commit": "9a59c30d00", "uncommitted_changes": True, "source_digest": "07f3"})
    'commit 9a59c30 with uncommitted changes (source 07f3)'
    """
    source = f"source {summary.get('source_digest')}"
    if not summary.get("commit"):
        return source
    edited = " with uncommitted changes" if summary.get("uncommitted_changes") else ""
    return f"commit {summary['commit'][:7]}{edited} ({source})"
