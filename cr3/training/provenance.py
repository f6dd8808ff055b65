"""RUN/code/from-step-N/: the code that took a run on from step N.

    code.json        the commit, and digests of the source, of the reward's file and of the neighbours that it imports
    changes.patch    `git diff HEAD`, of the modules that train.py has loaded
    reward/          a copy of the reward's file

People publish run folders. So no neighbour is copied, nor a file that git ignores, and what is private stays so.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cr3 import PACKAGE, SCRIPTS, outputs
from cr3.data.records import changed, read_object
from cr3.outputs import digest_of

DIFF = "diff --no-color --no-ext-diff --no-textconv --src-prefix=a/ --dst-prefix=b/ --relative HEAD".split()


def current(reward_files: Sequence[Path]) -> dict[str, Any]:
    """For code.json. `reward_files` are the reward's own, and then its neighbours."""
    source = sorted({*SCRIPTS.glob("*.py"), *PACKAGE.rglob("*.py")})
    is_checkout = git("ls-files", "train.py")  # an installed package may lie inside some other project's repository
    commit = git("rev-parse", "--verify", "--quiet", "HEAD").decode().strip() if is_checkout else ""
    return {
        "commit": commit or None,
        "uncommitted_changes": bool(git(*DIFF, "--name-only")) if commit else None,
        "source_digest": digest_of(" ".join(map(digest_of, source)).encode()),
        "reward_digest": " ".join(map(digest_of, reward_files)) or None,
    }


def record(run: Path, steps_done: int, code: dict[str, Any], reward_files: Sequence[Path]) -> None:
    """Unless the steps so far ran on the same code."""
    was: dict[str, Any] = {}
    for step, path in outputs.numbered(run / "code", "from-step-").items():
        if step <= steps_done:
            was = read_object(path / "code.json")
        else:  # those steps were lost, and will be done again
            outputs.Folder(path, "export").delete()
    if was == code:
        return

    target = run / f"code/from-step-{steps_done + 1}"
    with outputs.publishing(target) as folder:
        (folder / "code.json").write_text(json.dumps(code, indent=2) + "\n", encoding="utf-8")
        names = git(*DIFF, "--name-only", "-z").split(b"\0")[:-1] if code["commit"] else []
        edited = {SCRIPTS / os.fsdecode(name) for name in names} & loaded_files()
        edited -= {file.resolve() for file in reward_files[1:]}
        if edited:
            write_copy(folder / "changes.patch", git("--literal-pathspecs", *DIFF, "--", *edited), list(edited))
        for file in reward_files[:1]:
            if not git("-C", file.parent, "check-ignore", "--", file.name):
                write_copy(folder / "reward" / file.name, file.read_bytes(), [file])
    if steps_done:
        print(f"This run resumes on other code, which {target} records. It differs in: {', '.join(changed(was, code))}")


def loaded_files() -> set[Path]:
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    return {Path(file).resolve() for file in files if isinstance(file, str)}


def write_copy(file: Path, content: bytes, originals: Sequence[Path]) -> None:
    """Nobody can read it who cannot read them all."""
    mode = 0o666
    for original in originals:
        mode &= original.stat().st_mode | 0o600
    file.parent.mkdir(exist_ok=True)
    file.touch(mode)
    file.write_bytes(content)


def git(*arguments: str | Path) -> bytes:
    """What it prints, which is nothing if it fails or is not installed."""
    try:
        return subprocess.run(["git", "--no-optional-locks", *arguments], cwd=SCRIPTS, capture_output=True).stdout
    except OSError:
        return b""
