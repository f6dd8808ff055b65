"""evaluate.py --benchmark questions=FILE: any file that train.py reads, asked as its validation asks."""

import os
from dataclasses import replace
from pathlib import Path

from internals import data
from scoring import Item
from tasks import Question, all_questions

TAKEN = ("accuracy", "questions", "unreadable", "limit", "bare_word", "blind", "likelihood")  # in results.json


def own_questions(path: Path) -> list[Item]:
    """The headline is the accuracy over all questions, and each task has its own."""
    path = data.data_file(path)
    rows, _ = data.read_data(path)
    if os.environ.get("RANK", "0") == "0":
        print(data.describe(path, rows))
    ids_differ = len({row.id for row in rows}) == len(rows)
    rows = [row if ids_differ else replace(row, id=str(number)) for number, row in enumerate(rows, 1)]

    items = []
    for question in all_questions(rows):
        unit = question.id
        if not isinstance(rows[0], Question):  # a triplet is asked in each task
            question = replace(question, id=f"{unit}-{question.task}")
        groups = {"accuracy": question.id, metric_name(question.task): question.id}
        items.append(Item(question, unit, groups, options={}, rule="exact", golds=question.answers))
    return items


def metric_name(task: str) -> str:
    """
    >>> metric_name("counting"), metric_name("score")
    ('counting', 'task score')
    """
    return f"task {task}" if task in TAKEN or task.startswith(("score", "chose_", "ranked")) else task
