"""What Hugging Face's `datasets` reads for us: a save_to_disk() folder, an image folder, and a data set on the hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cr3.data.records import Entry
from cr3.errors import UserError, first_line

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")  # such as "TripletCLIP/TripletCLIP-High-Quality"
FILE_ENDING = re.compile(r"(?i)\.(jsonl?|csv|tsv|txt|parquet|pq)$")


def name_and_split(path: Path) -> tuple[Path, str]:
    name, _, split = str(path).rpartition(":")
    return (Path(name), split) if name and split.isidentifier() and not path.exists() else (path, "")


def is_data_set(path: Path) -> bool:
    """A folder or a hub name, perhaps followed by :SPLIT. What starts with a folder that is here is no hub name."""
    name, _ = name_and_split(path)
    is_on_the_hub = HUB_NAME.fullmatch(str(name)) and not FILE_ENDING.search(str(name)) and not name.parent.exists()
    return name.is_dir() or bool(is_on_the_hub)


def read_entries(path: Path, usual_splits: Sequence[str]) -> list[Entry]:
    name, split = name_and_split(path)
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name} is not a file, and a folder or a hub name needs a package: pip install datasets"
        ) from None
    is_saved = (name / "dataset_dict.json").exists() or (name / "state.json").exists()
    try:
        loaded = datasets.load_from_disk(str(name)) if is_saved else datasets.load_dataset(str(name))
    except Exception as error:  # those of its many readers have no common base
        raise UserError(f"cannot read {name} as a data set ({first_line(error)}): check it, or give a file") from error

    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    wanted = [split] if split else parts if len(parts) == 1 else usual_splits
    chosen = next((each for each in wanted if each in parts), None)
    if chosen is None:
        raise UserError(f"{name} has the splits {', '.join(parts)}: name one, as in {name}:{next(iter(parts))}")
    rows: list[dict[str, Any]] = parts[chosen].with_format("arrow")[:].to_pylist()  # images stay undecoded
    for column, feature in parts[chosen].features.items():
        if isinstance(feature, datasets.ClassLabel):
            names = dict(enumerate(feature.names))
            rows = [row | {column: names.get(row[column])} for row in rows]
    return [(f"{name}:{chosen}: row {number}", row) for number, row in enumerate(rows, 1)]
