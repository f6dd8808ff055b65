"""Our files in a folder that has no marker, told by their names and content. Release 0.1 wrote no markers."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cr3.data.records import read_object, read_objects
from cr3.stored.runs import is_run

CHECKPOINT_FILE = r"progress\.json|checksums\.json|\.metadata(\.tmp)?|(adam)?__\d+_\d+\.distcp"
EXPORT_FILE = (
    r"(generation_|processor_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
SCENE = r"(red|green|blue)-[a-z]+-(red|green|blue)-[a-z]+\.png"  # such as red-star-blue-circle.png
SCENE_ID = re.compile(r"(\d+)-(swap-attributes|swap-positions|replace-word)")
PREDICTIONS_START = b"index\tquestion\tanswer\tprediction\t"
GRID_START = b"| benchmark | variant | ours |"
REPORT_TITLE = "<title>CR³ training report</title>".encode()
REPORT_END = b"</body></html>\n"


def files_of(command: str, folder: Path) -> list[str]:
    """Those that the command wrote, by their names in the folder."""
    rules: dict[str, Callable[[Path], list[str]]] = {
        "train": run_files,
        "checkpoint": checkpoint_files,
        "export": export_files,
        "scenes": scene_files,
        "filter": filter_files,
        "evaluate": evaluation_files,
        "report": report_files,
        "grid": grid_files,
    }
    return rules[command](folder) if command in rules else []


def run_files(folder: Path) -> list[str]:
    if not is_run(folder):
        return []
    events = named(folder, r"events\.out\.tfevents\..*", inside="tensorboard")
    return named(folder, r"config\.json|(metrics|samples)\.jsonl") + events


def checkpoint_files(folder: Path) -> list[str]:
    """Other trainers write step-N/ with the same library, but no progress.json."""
    names = named(folder, CHECKPOINT_FILE)
    is_whole = "progress.json" in names and len(names) > 1
    return names if is_whole or folder.name == "partial" else []


def export_files(folder: Path) -> list[str]:
    if "cr3_max_pixels" not in read_object(folder / "config.json"):
        return []
    return named(folder, EXPORT_FILE)


def scene_files(folder: Path) -> list[str]:
    """The rows of test.jsonl and triplets.jsonl are numbered through, from 0."""
    for lists in (["test.jsonl", "triplets.jsonl"], ["triplets.jsonl"]):
        rows_by_list = [read_whole(folder / name) for name in lists]
        numbers = [scene_number(row) for rows in rows_by_list for row in rows]
        if all(rows_by_list) and numbers == list(range(len(numbers))):
            return lists + named(folder, SCENE, inside="images")
    return []


def scene_number(row: dict[str, Any]) -> int | None:
    """None unless the row is as scenes.py writes it, with captions that spell out the names of its images."""
    for prefix in ("", "neg_"):
        words = str(row.get(f"{prefix}caption")).replace(" to the left of a ", " ").removeprefix("a ").split()
        if row.get(f"{prefix}image") != f"images/{'-'.join(words)}.png":
            return None
    match = SCENE_ID.fullmatch(str(row.get("id")))
    return int(match[1]) if match and len(row) == 5 else None


def filter_files(folder: Path) -> list[str]:
    summary = read_object(folder / "filter.json")
    if not summary.keys() >= {"format_version", "settings", "counts"}:
        return []
    names = named(folder, r"filter\.(json|png)")
    scored: set[str] = set()
    for name in named(folder, r"[0-9a-f]{16}\.json", inside="scores"):
        scored.update(map(json.dumps, read_object(folder / name).get("records", [])))
    rows = read_whole(folder / "triplets.jsonl")
    if len(rows) != summary["counts"].get("kept") or not scored.issuperset(map(json.dumps, rows)):
        return names
    return names + [name for name in named(folder, r"triplets\.jsonl") if rows or not start_of(folder / name)]


def evaluation_files(folder: Path) -> list[str]:
    names = []
    results = read_object(folder / "results.json")
    if any(isinstance(scores, dict) and "score_low" in scores for scores in results.values()):
        names.append("results.json")  # all that --score writes
    if read_object(folder / "evaluation.json").keys() >= {"format_version", "think", "model"}:
        names += ["evaluation.json", *named(folder, r"rank-\d+\.jsonl", inside="replies")]
        for name in named(folder, r".*\.tsv"):
            header = start_of(folder / name).splitlines()[:1]
            if header and header[0].startswith(PREDICTIONS_START) and b"\tscoring" in header[0]:
                names.append(name)
    return names


def report_files(folder: Path) -> list[str]:
    """A page that has been added to no longer ends as ours do."""
    pages = [name for name in named(folder, r".*\.html?") if REPORT_TITLE in start_of(folder / name)]
    return [name for name in pages if (folder / name).read_bytes().endswith(REPORT_END)]


def grid_files(folder: Path) -> list[str]:
    match read_object(folder / "recipe.json").get("settings"):
        case [str(), *_, None | int(), str()]:  # the model, its flags, --max-pixels and --evaluate-flags
            tables = named(folder, r"results\.md")
            return ["recipe.json", *(name for name in tables if is_grid_table((folder / name).read_bytes()))]
    return []


def is_grid_table(content: bytes) -> bool:
    """With nothing added."""
    return content.startswith(GRID_START) and all(line.count(b"|") == 7 for line in content.splitlines())


def named(folder: Path, pattern: str, inside: str = "") -> list[str]:
    """The files in the folder, or in a folder inside it, whose names match."""
    files = [file for file in (folder / inside).glob("*") if re.fullmatch(pattern, file.name) and file.is_file()]
    return sorted(file.relative_to(folder).as_posix() for file in files)


def start_of(file: Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(1024)


def read_whole(file: Path) -> list[dict[str, Any]]:
    """Empty unless each line of the file holds a JSON object."""
    rows = read_objects(file)
    return rows if rows and len(rows) == len(file.read_bytes().splitlines()) else []
