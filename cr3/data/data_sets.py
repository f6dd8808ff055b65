"""One split of a data set: a save_to_disk() folder, an image folder, or a name on the hub."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from cr3.data.cells import seems_an_image
from cr3.data.files import Source, read_files
from cr3.data.records import Record
from cr3.errors import UserError, first_line

Split = tuple[str, ...]  # its names

TRAIN: Split = ("train", "training")
VALIDATION: Split = ("validation", "val", "valid", "dev")
TEST: Split = ("test", "testing")
NAMES_A_SPLIT = re.compile(r"(?i)(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing|mini|[ab])?|eval)(?![a-z])")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")  # such as "TripletCLIP/TripletCLIP-High-Quality"
FILE_ENDING = re.compile(r"(?i)\.(jsonl?|csv|tsv|txt|parquet|pq)$")


def read_source(path: Path, wanted: Sequence[str], takes_any: bool = False) -> Source:
    """The records of one split: the one that NAME:SPLIT names, or else the wanted one.

    No split stands in for another, but for a run that began so, which `takes_any`. Data without splits serves for all.
    """
    before, _, after = str(path).rpartition(":")
    name, named = (Path(before), after) if before and after.isidentifier() and not path.exists() else (path, "")

    def chosen(splits: Collection[str]) -> str:
        [first, *others] = splits
        serves_for_all = not others and (takes_any or not NAMES_A_SPLIT.search(first))
        if serves_for_all and named in ("", "train", first):
            return first
        spellings = {split.lower(): split for split in splits}
        for split in [named.lower()] if named else wanted:
            if split in spellings:
                return spellings[split]
        if not first:
            raise UserError(f"{name} was saved without splits: leave out :{named}")
        problem = f'{name} has the splits {", ".join(splits)}, and no "{named or wanted[0]}"'
        nearest = max(splits, key=lambda split: wanted[0][:3] in split.lower())
        raise UserError(f"{problem}. If another is meant, name it, as in {name}:{nearest}")

    def part_of(whole: Source, split_of: Callable[[Any], str]) -> Source:
        """Of one table for several splits."""
        splits = [split_of(record) if isinstance(record, dict) else "" for _, record in whole.records]
        found = sorted(set(splits) - {""})
        if not named and (takes_any or (len(found) < 2 and not name.is_dir())):
            return whole
        kept = ("", chosen(found or [""]))
        return whole._replace(
            records=[each for each, split in zip(whole.records, splits, strict=True) if split in kept]
        )

    is_on_the_hub = HUB_NAME.fullmatch(name.as_posix()) and not FILE_ENDING.search(name.name)
    if not (name.is_dir() or (is_on_the_hub and not name.parent.exists())):
        return part_of(read_files(name), split_in_column)
    # The library would read a CSV file's 007 as 7, and None as nothing.
    if (name / "metadata.csv").exists():
        return part_of(read_files(name / "metadata.csv"), lambda row: split_in_column(row) or split_in_path(row))
    if tables := {file.parent.name: file for file in sorted(name.glob("*/metadata.csv"))}:
        return read_files(tables[chosen(tables)])
    parts = load(name)
    split = chosen(parts)
    rows = enumerate(rows_of(parts[split]), 1)
    return Source([(f"{name}:{split or 'train'}: row {number}", row) for number, row in rows], name.absolute())


def split_in_column(record: Record) -> str:
    cell = str(record.get("split") or record.get("Split")).strip().lower()
    return cell if NAMES_A_SPLIT.search(cell) else ""


def split_in_path(record: Record) -> str:
    """The split in whose folder the row's image lies."""
    paths = [cell for cell in record.values() if isinstance(cell, str) and seems_an_image(cell)]
    folders = [folder for path in paths for folder in PureWindowsPath(path).parent.parts]
    return next(filter(NAMES_A_SPLIT.search, folders), "")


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
    if list(parts) != ["train"] or patterns != {"train": ["**"]}:
        return parts
    # The library has found no split, and calls all of it "train".
    matches = [NAMES_A_SPLIT.search(file.stem) for file in sorted(name.iterdir()) if FILE_ENDING.search(file.name)]
    return {next((match[0] for match in matches if match), ""): parts["train"]}


def rows_of(part: Any) -> list[dict[str, Any]]:
    rows = part.with_format("arrow")[:].to_pylist()  # images stay undecoded
    for column, feature in part.features.items():
        if names := dict(enumerate(getattr(feature, "names", ()))):  # a ClassLabel's
            rows = [row | {column: names.get(row[column])} for row in rows]
    return rows
