"""All of CR³ that is not the paper. docs/changing.md has its parts, and the order in which they may import."""

from pathlib import Path

RELEASE = "0.3"
PACKAGE = Path(__file__).resolve().parent
IS_INSTALLED = (PACKAGE / "scripts").is_dir()
SCRIPTS = PACKAGE / "scripts" if IS_INSTALLED else PACKAGE.parent  # where train.py lies
