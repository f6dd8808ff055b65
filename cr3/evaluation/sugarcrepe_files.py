"""SugarCrepe's files: one for each category, such as swap_att.json, with an object of rows by id."""

from pathlib import Path
from typing import Any

from cr3.data.records import read_json
from cr3.evaluation.benchmark_files import refuse

COLUMNS = ("filename", "caption", "negative_caption")
CATEGORIES = ("add_", "replace_", "swap_")  # how a file's name starts


def category_files(path: Path) -> list[Path]:
    """One such file, or those of a folder. The publisher's repository has them in data/."""
    if path.is_file():
        return [path]
    for folder in (path / "sugarcrepe", path / "data", path):
        files = [file for file in sorted(folder.glob("*")) if file.suffix.lower() == ".json"]
        if folder.name != "sugarcrepe":  # other files may lie here
            files = [file for file in files if file.name.lower().startswith(CATEGORIES)]
        files = [file for file in files if not file.name.startswith(".")]
        if files:
            return files
    return []


def read_rows(file: Path) -> dict[str, dict[str, Any]]:
    rows = read_json(file)
    problems = []
    for key, row in rows.items():
        cells = row if isinstance(row, dict) else {}
        lacking = [name for name in COLUMNS if not isinstance(cells.get(name), str) or not cells[name].strip()]
        if lacking:
            problems.append(f"{file}: row {key}: no text for {', '.join(lacking)}")
    refuse(problems, "cannot be read; mend them or download the file again")
    return rows
