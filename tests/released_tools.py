"""A script of tools/ as it was at 9a59c30, run in this process."""

import subprocess
from pathlib import Path

import pytest


def released_tool(module):
    """The names that the release's version of this module defines."""
    file = Path(module.__file__)
    source = subprocess.run(["git", "show", f"9a59c30:tools/{file.name}"], cwd=file.parent, capture_output=True)
    if source.returncode:
        pytest.skip("needs commit 9a59c30 in the git history")
    names = {"__name__": __name__, "__file__": str(file)}
    exec(source.stdout, names)
    return names
