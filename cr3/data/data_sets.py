"""One split of a data set: a save_to_disk() folder, an image folder, or a name on the hub."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from cr3.data.files import Source, read_files
from cr3.errors import UserError, first_line

TRAIN = ("train", "training")
VALIDATION = ("validation", "val", "valid", "dev")
TEST = ("test", "testing")
NAMES_A_SPLIT = re.compile(r"(?i)train|val|dev|test")  # also "testmini"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")  # such as "TripletCLIP/TripletCLIP-High-Quality"
FILE_ENDING = re.compile(r"(?i)\.(jsonl?|csv|tsv|txt|parquet|pq)$")


def read_source(path: Path, wanted: Sequence[str]) -> Source:
    """A file's records, or those of a data set's split: the one that NAME:SPLIT names, or else the wanted one."""
    before, _, after = str(path).rpartition(":")
    name, named = (Path(before), after) if before and after.isidentifier() and not path.exists() else (path, "")
    is_on_the_hub = HUB_NAME.fullmatch(name.as_posix()) and not FILE_ENDING.search(name.name)
    if not (name.is_dir() or (is_on_the_hub and not name.parent.exists())):
        return read_files(path)

    def chosen(splits: Collection[str]) -> str:
        """Another split never stands in for the wanted one. A data set that has no splits serves for any."""
        [first, *others] = splits
        if not others and not NAMES_A_SPLIT.search(first) and named in ("", "train", first):
            return first
        spellings = {split.lower(): split for split in splits}
        for split in [named.lower()] if named else wanted:
            if split in spellings:
                return spellings[split]
        if not first:
            raise UserError(f"{name} was saved without splits: leave out :{named}")
        problem = f'{name} has the splits {", ".join(splits)}, and no "{named or wanted[0]}"'
        raise UserError(f"{problem}. If another is meant, name it, as in {name}:{first}")

    # The library would read a CSV file's 007 as 7, and None as nothing.
    if (name / "metadata.csv").exists():
        whole = read_files(name / "metadata.csv")
        splits = [folder_of(record) for _, record in whole.records]
        split = chosen(sorted(set(filter(None, splits))) or [""])
        return whole._replace(
            records=[each for each, its in zip(whole.records, splits, strict=True) if its in (split, "")]
        )
    if tables := {file.parent.name: file for file in sorted(name.glob("*/metadata.csv"))}:
        return read_files(tables[chosen(tables)])
    parts = load(name)
    split = chosen(parts)
    rows = enumerate(rows_of(parts[split]), 1)
    return Source([(f"{name}:{split or 'train'}: row {number}", row) for number, row in rows], name.absolute())


def folder_of(record: Any) -> str:
    """The split in whose folder the row's image lies, if it does."""
    file = str(record.get("file_name")) if isinstance(record, dict) else ""
    first = re.split(r"[/\\]", file.removeprefix("./"))[0]
    return first if first.lower() in (*TRAIN, *VALIDATION, *TEST) else ""


def load(name: Path) -> dict[str, Any]:
    """By split. What was saved without splits has the name ""."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"{name} is not a file, and a folder or a hub name needs: pip install datasets") from None
    try:
        if (name / "state.json").exists():
            return {"": datasets.load_from_disk(str(name))}
        if (name / "dataset_dict.json").exists():
            return dict(datasets.load_from_disk(str(name)))
        parts = dict(datasets.load_dataset(str(name)))
        patterns = datasets.data_files.get_data_patterns(str(name.absolute())) if name.is_dir() else None
    except Exception as error:  # those of its many readers have no common base
        raise UserError(f"cannot read {name} as a data set ({first_line(error)}): check it, or give a file") from error
    has_no_splits = list(parts) == ["train"] and patterns == {"train": ["**"]}  # the library calls all of it "train"
    return {"": parts["train"]} if has_no_splits else parts


def rows_of(part: Any) -> list[dict[str, Any]]:
    rows = part.with_format("arrow")[:].to_pylist()  # images stay undecoded
    for column, feature in part.features.items():
        if names := dict(enumerate(getattr(feature, "names", ()))):  # a ClassLabel's
            rows = [row | {column: names.get(row[column])} for row in rows]
    return rows
