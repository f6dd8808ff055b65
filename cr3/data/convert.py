"""A record of any layout as one of rows.py's two. columns.py has decided what each of the file's columns means."""

import itertools
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cr3.data import cells, chats, options, pictures, rows
from cr3.data.chats import is_chat
from cr3.data.columns import LAYOUTS, QUESTIONS, Columns, has_placeholders, normalised, quoted
from cr3.data.records import Number, Record, with_numbers
from cr3.errors import UserError
from rewards import ANSWER, TAG, read_answer
from tasks import Row, make_question

PLACEHOLDER = re.compile(r"<(ref)-object>|<(bbox)>")  # ms-swift's


def to_row(record: Record, columns: Columns, folder: Path, source: str, has_reward: bool, needs_answer: bool) -> Row:
    """A triplet or a question, or a UserError that says what to mend. keys.py then settles a question's answers."""
    name = id_of(record, columns, source)
    if columns.kind == "questions":
        row = question_in(record, columns, has_reward, needs_answer)
        return rows.question(row | {"id": name}, folder, source, record)
    row = {role: columns.cell(record, role) for role in LAYOUTS[columns.kind]} | {"id": name}
    if columns.kind == "the authors' triplets":  # the images of shard 5 are in shard-5/, or else in 5/
        shard = f"shard-{row['shard']}"
        shard = shard if (folder / shard).is_dir() else "." if row["shard"] is None else row["shard"]
        row |= {"image": f"{shard}/{name}.image", "neg_image": f"{shard}/{name}.neg_image"}
    if columns.kind == "choices between two captions":  # SugarCrepe's has no second image, so it serves only vg-tcr
        triplet = rows.triplet(row | {"neg_image": row["image"]}, folder, source, record)
        swap = zlib.crc32(triplet.neg_caption.encode()) % 2 == 1  # as good as random, and the same in every run
        return make_question(triplet, "vg-tcr", swap)
    return rows.triplet(row, folder, source, record)


def id_of(record: Record, columns: Columns, source: str) -> str:
    """Its own, or else its line's number."""
    name = columns.cell(record, "id")
    return source.replace(" ", ":").rpartition(":")[2] if name is None else str(name)


def question_in(record: Record, columns: Columns, has_reward: bool, needs_answer: bool) -> Record:
    row = chat_in(record, columns)
    fill_placeholders(row, columns.cell(record, "objects"))
    row["replies"] = list(map(with_answer_block, row["replies"]))
    read_answers(row, columns, has_reward, needs_answer)
    row["reply"] = written_reply([*row["replies"], columns.cell(record, "reasoning")], row["answers"])

    hints = [each for each in cells.listed(columns.cell(record, "hint")) if not cells.is_none(each)]
    for hint in (cells.text(columns.name("hint"), each) for each in hints):
        if " " not in hint or hint not in row["turns"][-1]:  # MathVista's "query" has its hint
            row["turns"][-1] += f"\n{hint}" if hint.lower().startswith("hint") else f"\nHint: {hint}"
    row["options"], lines = options.options_in(record, columns, row["turns"][-1])
    row["turns"][-1] += lines

    pictures.gather(row, record, columns)
    pictures.refuse_unread(row, record, columns, has_reward)
    return row


def chat_in(record: Record, columns: Columns) -> Record:
    """The row's texts. The first of its "replies" holds the answer, and any of them may hold reasoning."""
    if "prompt" not in columns.roles:
        raise UserError(no_prompt(columns))
    name = columns.filled(record, "prompt") or columns.name("prompt")
    cell: Any = record.get(name)
    if cell and isinstance(cell, dict | list) and not is_chat(cell):
        mend = 'give one text or a chat; if the file is saved by column, save it by row (orient="records")'
        raise UserError(f'"{name}" holds several values; {mend}')
    chat: Record = {"system": None, "turns": [cell], "reply": None, "images": []}
    if is_chat(cell):
        chat = chats.read_chat(cell)

    turns = [cells.text(name, text) for text in history_in(record, columns) + chat["turns"]]
    if rest := columns.filled(record, "input"):
        turns[-1] += "\n" + cells.text(rest, record[rest])
    system = columns.cell(record, "system") if cells.is_blank(chat["system"]) else chat["system"]
    task = columns.cell(record, "task")
    answer = answer_in(record, columns.filled(record, "answer"))
    written = {name: chat["reply"]} | {each: record.get(each) for each in columns.roles.get("reply", ())}
    replies = [answer, *(written[each] for each in written if answer is not None or each not in columns.beside_answers)]
    images = columns.cell(record, "images")
    return {
        "turns": turns,
        "system": "" if system is None else cells.text("system", system),
        "task": "default" if task is None else cells.text(columns.name("task"), task),
        "replies": [unwrapped(reply) for reply in replies if not cells.is_blank(reply)],
        "answer_column": columns.filled(record, "answer") or columns.roles.get("answer", [*written])[-1],
        "images": cells.listed(images) or chat["images"],
        "markers_are_text": images == [] and name == "prompt" and not is_chat(cell),  # it says that it has no image
    }


def no_prompt(columns: Columns) -> str:
    """What a record that is no row seems to be, and what to change."""
    if lists := [name for name, cell in columns.samples.items() if is_chat(cell)]:
        return f"this object is not a row, but holds a list under {quoted(sorted(lists))}; save only the list of rows"
    filled = quoted(name for name in columns.names if name in columns.samples) or "none"
    question = QUESTIONS["prompt"].replace(" ", " or ")
    triplet = ", ".join(rows.TRIPLET)
    return f"the filled columns are {filled}; a question needs one named {question}, and a triplet {triplet}"


def history_in(record: Record, columns: Columns) -> list[Any]:
    cell = cells.structure(columns.cell(record, "history")) or []
    if is_chat(cell):
        return chats.read_chat([*cell, {"role": "user"}])["turns"][:-1]
    if not isinstance(cell, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in cell):
        raise UserError(f'"{columns.name("history")}" is not a list of [question, reply] pairs; mend or rename it')
    return list(itertools.chain(*cell))


def fill_placeholders(row: Record, cell: Any) -> None:
    """ms-swift's <ref-object> and <bbox>, from {"ref": [...], "bbox": [...]} or a list of {"caption", "bbox"}."""
    if cell is None:
        if "<ref-object>" in f"{row['turns'][-1]}{row['replies'][:1]}" or row["replies"][:1] == ["<bbox>"]:
            raise UserError('it has <ref-object> or <bbox>, and no "objects" to fill them from; write them out')
        return
    if not has_placeholders(f"{row['turns']}{row['replies']}"):
        return
    objects = with_numbers(cells.structure(cell))
    if is_chat(objects):
        objects = {"ref": [each.get("caption") for each in objects], "bbox": [each.get("bbox") for each in objects]}
    if not isinstance(objects, dict) or not all(isinstance(objects.get(kind) or [], list) for kind in ("ref", "bbox")):
        raise UserError('"objects" should be {"ref": [names], "bbox": [boxes]}, to fill <ref-object> and <bbox> from')

    def filled(texts: list[Any]) -> list[Any]:
        left = {kind: iter(objects.get(kind) or []) for kind in ("ref", "bbox")}

        def value(placeholder: re.Match[str]) -> str:
            found = next(left[placeholder[1] or placeholder[2]], None)
            if found is None:
                raise UserError(f'"objects" has too few values for the {placeholder[0]} of its texts; add more')
            return found if isinstance(found, str) else json.dumps(found)

        return [PLACEHOLDER.sub(value, text) if isinstance(text, str) else text for text in texts]

    row["replies"] = [filled([*row["turns"], reply])[-1] for reply in row["replies"]]
    row["turns"] = filled(row["turns"])


# Answers


def answer_in(record: Mapping[str, Any], name: str) -> Any:
    """verl keeps it inside its column."""
    cell = record.get(name)
    return cell.get("ground_truth") if isinstance(cell, dict) and normalised(name) == "reward_model" else cell


def unwrapped(cell: Any) -> Any:
    """From TRL's completion of one turn, or VQA's answer from each of several people."""
    if is_chat(cell) and len(cell) == 1 and "role" in cell[0]:
        return chats.text_of(cell[0])
    if is_chat(cell) and all("answer" in each for each in cell):
        return [each["answer"] for each in cell]
    return cell


def with_answer_block(reply: Any) -> Any:
    """
    >>> with_answer_block("<think>Hm.</think> Red")
    '<think>Hm.</think><answer>Red</answer>'
    """
    if not isinstance(reply, str) or "</think>" not in reply or "<answer>" in reply:
        return reply
    thought, end, answer = reply.rpartition("</think>")
    return f"{thought}{end}<answer>{answer.strip()}</answer>" if answer.strip() else reply


def read_answers(row: Record, columns: Columns, has_reward: bool, needs_answer: bool) -> None:
    """Gives the row its "answers". A user's reward may do without answers."""
    try:
        if not row["replies"] and "answer" not in columns.roles:
            wanted = " or ".join(QUESTIONS["answer"].split()[:3])
            raise UserError(f"missing answer among {quoted(columns.names)}; fill a column {wanted}, or give --reward")
        row["answers"] = answers_in(row["answer_column"], next(iter(row["replies"]), None), has_reward)
    except UserError:
        if needs_answer:
            raise
        row["answers"] = []


def written_reply(replies: list[Any], answers: list[str]) -> str:
    """One that says more than the answer, and best one with an answer block. A list of texts is a reply's steps."""
    texts = [reply for reply in replies[:1] if isinstance(reply, str)]  # a list in the first is of accepted answers
    texts += ["\n".join(step for step in cells.listed(reply) if type(step) is str) for reply in replies[1:]]
    longer = [text for text in texts if text.strip() not in answers and ANSWER.sub("", text).strip()]
    return max(longer, key=lambda text: "<answer>" in text, default="")


def answers_in(name: str, cell: Any, has_reward: bool) -> list[str]:
    """Each accepted answer. Outside the column "answer", a list of numbers is one answer, such as a box.

    >>> answers_in("answer", [3, "three"], False), answers_in("solution", [0, 0, 4, 4], False)
    (['3', 'three'], ['[0, 0, 4, 4]'])
    """
    if not isinstance(cell, list) or not cell:
        return [bare_answer(name, cell)]
    if len(cell) > 1 and all(isinstance(each, Number | int | float) for each in cell):
        numbers = with_numbers(cell)
        if normalised(name) not in ("answer", "answers"):
            return [json.dumps(numbers)]
        if len(numbers) == 4 and numbers[0] < numbers[2] and numbers[1] < numbers[3] and not has_reward:
            raise UserError("its answer may be one box, or four accepted numbers; write it as one text, or as four")
    return list(dict.fromkeys(bare_answer(name, each) for each in cell))


def bare_answer(name: str, cell: Any) -> str:
    """
    >>> bare_answer("solution", "<think>Two and one.</think> <answer> 3 </answer>")
    '3'
    """
    if isinstance(cell, dict | list) and cell:
        raise UserError(f'"{name}" holds a structure, which no reply can equal; give text, or judge it with --reward')
    text = cells.text(name, cell)
    answer = read_answer(text) or text
    if TAG.search(answer):
        raise UserError(f'"{name}" holds a <think> or <answer> tag but not one answer block; give the bare answer')
    return answer
