"""What evaluate.py keeps in its --out folder."""

from pathlib import Path

from cr3.data.tables import read_table
from cr3.evaluation.predictions import read_predictions, write_predictions
from cr3.evaluation.scoreboard import Results
from cr3.evaluation.scoring import Item, judge

__all__ = ["Results", "read_predictions", "stored_right", "write_predictions"]


def stored_right(name: str, file: Path) -> tuple[list[Item], list[float]]:
    """The items of a NAME.tsv, and how right each was when it was scored. Release 0.1 stored only the replies."""
    items, replies = read_predictions(name, file)
    rows = [row for _, row in read_table(file, "index")]
    if "right" in rows[0]:
        return items, [float(row["right"]) for row in rows]
    return items, [float(judge(item, reply)[1]) for item, reply in zip(items, replies, strict=True)]
