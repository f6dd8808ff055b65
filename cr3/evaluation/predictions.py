"""Predictions files: ours, which can be scored again without the benchmark's own files, and VLMEvalKit's."""

import csv
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.data.records import Record, parse_json
from cr3.data.tables import as_text, read_table
from cr3.errors import UserError
from cr3.evaluation.benchmark_cells import index_cell, option_key, text_cell, whole_number
from cr3.evaluation.benchmark_files import convert
from cr3.evaluation.completeness import check_complete
from cr3.evaluation.scoring import Item, judge
from cr3.evaluation.vlmevalkit import TSV_FILES, vlmevalkit_item, with_known_groups
from cr3.stored import evaluations
from tasks import Question

COLUMNS = ["index", "question", "answer", "prediction", "scoring", "read", "right"]
RULES = ("option", "number", "exact", "value", "open", "text", "formula", "reward")


def write_predictions(
    file: Path, items: Sequence[Item], replies: Sequence[str], bare_word: bool = False, log_probs: Sequence[Any] = ()
) -> None:
    """A TSV file. The columns from `read` on are for whoever opens it: scoring it again reads the replies afresh."""
    with open(file, "w", newline="", encoding="utf-8") as out:
        writer = csv.writer(out, delimiter="\t")
        writer.writerow([*COLUMNS, "log_probs"] if log_probs else COLUMNS)
        for index, (item, reply) in enumerate(zip(items, replies, strict=True)):
            scoring = {name: value for name, value in vars(item).items() if name != "terms" or value}
            question = scoring.pop("question")
            read, right = judge(item, reply, bare_word)
            cells = [question.id, question.text, question.answer, reply, json.dumps(scoring)]
            cells += [read or "", f"{right:g}"]
            if log_probs:
                cells.append(json.dumps(log_probs[index]))
            writer.writerow(map(as_text, cells))


def read_predictions(name: str, file: Path, limit: int | None = None) -> tuple[list[Item], list[str]]:
    """Items and replies: all, or the first `limit` and the rest of their groups."""
    columns = ["index", "answer", "prediction"]
    if name not in TSV_FILES:
        columns.append("scoring")
    rows = [(source, evaluations.unescaped(row)) for source, row in read_table(file, *columns)]
    if not rows:
        raise UserError(f"{file} has no predictions")

    def to_items(row: Record, _: str) -> list[Item]:
        return [our_item(name, row) if "scoring" in row else vlmevalkit_item(name, row, [])]

    items = convert(rows, to_items)
    check_complete(name, items)
    units = {item.unit for item in items[:limit]}
    kept = [index for index, item in enumerate(items) if item.unit in units]
    return [items[index] for index in kept], [rows[index][1]["prediction"] for index in kept]


def our_item(name: str, row: Record) -> Item:
    scoring = scoring_cell(row["scoring"])
    answer = row["answer"] if scoring.get("rule") == "reward" else text_cell("answer", row["answer"])  # it needs none
    question = Question(index_cell(row["index"]), name, (row["question"],), answer)
    item = Item(question, **scoring)
    if item.rule == "option" and not evaluations.is_beyond(answer, item.options):
        answer = option_key(answer, item.options)
    elif item.rule == "number":
        answer = str(whole_number("answer", answer))
    item = replace(item, question=replace(question, answer=answer))
    return with_known_groups(name, item)


def scoring_cell(cell: str) -> dict[str, Any]:
    """An item's fields, as write_predictions put them."""
    try:
        fields = parse_json(cell)
    except ValueError:
        fields = None
    match fields:
        case {"unit": str(), "groups": dict(groups), "options": dict(options)} if groups:
            texts = [*groups.values(), *options.values(), *fields.get("golds", [])]
            is_judged = fields.get("rule") != "reward" or (
                fields.get("golds") and "accuracy" in fields.get("terms", ())
            )
            if fields.get("rule", "option") in RULES and is_judged and all(isinstance(text, str) for text in texts):
                return fields
    raise UserError("the scoring cell is not as evaluate.py wrote it")
