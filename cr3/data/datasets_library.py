"""What Hugging Face's `datasets` reads for us: a save_to_disk() folder, an image folder, and a data set on the hub."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from cr3.data import files
from cr3.data.records import PlacedRecord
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


def read_entries(path: Path, usual_splits: Sequence[str]) -> tuple[list[PlacedRecord], Path]:
    """The records, and the folder that their paths start from."""
    name, split = name_and_split(path)

    def chosen(splits: Collection[str]) -> str:
        wanted = [split] if split else splits if len(splits) == 1 else usual_splits
        for each in wanted:
            if each in splits:
                return each
        raise UserError(f"{name} has the splits {', '.join(splits)}: name one, as in {name}:{min(splits)}")

    tables = {file.parent.name: file for file in (*name.glob("metadata.csv"), *name.glob("*/metadata.csv"))}
    if tables:  # the library would read 007 as 7, and None as nothing
        file = tables[chosen(tables)]
        return files.read_entries(file), file.absolute().parent
    parts = load(name)
    return entries_of(parts[chosen(parts)], f"{name}:{chosen(parts)}"), name.absolute()


def load(name: Path) -> dict[str, Any]:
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
    return loaded if isinstance(loaded, dict) else {"train": loaded}


def entries_of(part: Any, source: str) -> list[PlacedRecord]:
    rows = part.with_format("arrow")[:].to_pylist()  # images stay undecoded
    for column, feature in part.features.items():
        if names := dict(enumerate(getattr(feature, "names", ()))):  # a ClassLabel's
            rows = [row | {column: names.get(row[column])} for row in rows]
    return [(f"{source}: row {number}", row) for number, row in enumerate(rows, 1)]
