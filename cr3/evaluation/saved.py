"""What evaluate.py keeps in its --out folder, and reading it back. No torch.

evaluation.json        the digests of the model's files, and the settings that the replies came from
replies/rank-N.jsonl   each reply as it comes, under a key that covers whatever else decides it
NAME.tsv               a benchmark's questions and replies, which can be scored again with no other file
results.json           each benchmark's scores, and how they were had
"""

import argparse
import contextlib
import csv
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from cr3 import PACKAGE, SCRIPTS, outputs, reading
from cr3.data.options import listed_in
from cr3.data.records import Record, changed, parse_json, read_json, read_object, read_objects
from cr3.data.tables import as_text, read_table
from cr3.errors import UserError
from cr3.evaluation import vlmevalkit
from cr3.evaluation.benchmarks import check_complete, kind
from cr3.evaluation.cells import gold_answers, index_cell, option_key, text_cell, whole_number
from cr3.evaluation.files import SPREADSHEETS_OWN, THOUSANDS, WITH_A_COMMA, convert, with_decimal_keys
from cr3.evaluation.items import RULES, Item, judge
from cr3.evaluation.scoring import TABLE_3
from cr3.model import sources
from cr3.outputs import Folder, digest_of
from cr3.reading.values import same_value
from cr3.stored import evaluations
from tasks import Question

Results = dict[str, dict[str, Any]]  # benchmark -> metric -> value

REPLIES = "rank-*.jsonl"
CODE = [SCRIPTS / "policy.py", SCRIPTS / "rollout.py", PACKAGE / "data/images.py", PACKAGE / "rounding.py"]
CODE += sorted(PACKAGE.glob("model/*.py"))
COLUMNS = ["index", "question", "answer", "prediction", "scoring", "read", "right"]
PROTOCOL = ("limit", "bare_word", "blind", "likelihood")  # flags that a result notes if given: they change its meaning
ASKED = "think instruction max_pixels max_new_tokens bf16 blind likelihood cut_off reward_function".split()


class Reply(NamedTuple):
    text: str
    cut_off: bool = False


# The folder.


def lock(out: Path | None) -> contextlib.AbstractContextManager[object]:
    """Keep other commands out of the folder, if there is one."""
    return outputs.claim(out, "evaluate") if out else contextlib.nullcontext()


def claim(args: argparse.Namespace, loaded: Mapping[str, Sequence[object]], max_pixels: int, ranks: int) -> None:
    """A folder's results stand side by side, so they must come from the same model files and settings."""
    for name, path in args.benchmark:
        claim_result(args.out, name, path, len(loaded[name]), args.limit, asks=True)
    model_files = sources.deciding_files(args.model)
    now = {
        "format_version": 1,
        "think": args.think,
        "max_new_tokens": args.max_new_tokens,
        "max_pixels": max_pixels,
        "fp32": args.fp32 or None,  # None equals a missing entry
        "bf16": args.bf16 or None,
        "instruction": args.instruction,
        "blind": args.blind or None,
        "likelihood": args.likelihood or None,
        "model": {name: digest_of(file) for name, file in model_files.items()},
    }
    folder = Folder(args.out, "evaluate")
    file = args.out / "evaluation.json"
    folder.check([file.name, *outputs.named(args.out, f"replies/{REPLIES}")])
    has_predictions = any(folder.owns(name) for name in folder.listing() if name.endswith(".tsv"))
    was = now
    if has_predictions or saved_replies(args.out):  # a failure before the first reply has no hold on the folder
        written = file.stat().st_mtime if file.exists() else 0
        was = evaluations.upgraded(read_object(file), now, args.model, list(model_files.values()), written)
    if differing := changed(was, now):
        flags = ", ".join(differing).replace("_", "-")
        raise UserError(f"{args.out} holds replies made with another {flags}: choose another --out")
    folder.write(file.name, json.dumps(was | now, indent=2) + "\n")
    folder.open_logs([f"replies/rank-{rank}.jsonl" for rank in range(ranks)])


def claim_result(out: Path | None, name: str, path: Path, questions: int, limit: int | None, asks: bool) -> None:
    """Raise if a benchmark's result would replace a file of the user's, a fuller result, or that of another file.

    `path` holds its questions, or its predictions if the command only scores and `asks` no model.
    """
    if out is None:
        return
    folder = Folder(out, "evaluate")
    predictions = f"{name}.tsv"
    folder.check(["results.json", predictions] if asks else ["results.json"])
    earlier = read_object(out / "results.json").get(name, {})
    if limit and earlier.get("questions", 0) > questions:
        raise UserError(
            f"{out} holds the results of {earlier['questions']} questions of {name}, which --limit {limit} would "
            "replace: choose another --out"
        )

    files = folder.notes().get("sources", {})
    source = Path(files.get(name, path)) if asks else out / predictions
    if earlier and folder.owns(predictions) and source.exists() and not overlap(source, path):
        raise UserError(
            f"{out} holds the results of {name} on {source}, which would be replaced: "
            f"label this one, as in {name}-2={path}, or choose another --out"
        )
    if asks:
        folder.note(sources=files | {name: str(path.resolve())})


def overlap(one: Path, other: Path) -> bool:
    """A benchmark may be given by its file, or by a folder above it."""
    return one.resolve().is_relative_to(other.resolve()) or other.resolve().is_relative_to(one.resolve())


# Replies.


def keys(questions: Sequence[Question], instruction: str | None, asked: Mapping[str, Any]) -> list[str]:
    """Each names a question by all that the model is shown, how it is asked, and the code that asks it."""
    common = [dict(asked), [digest_of(file) for file in CODE]]
    found = []
    for question in questions:
        parts = question.content(instruction)
        shown = [[type(part).__name__, part] if isinstance(part, str) else digest_of(part) for part in parts]
        decides = [common, question.id, shown, question.choices if asked.get("likelihood") else ()]
        found.append(hashlib.sha256(json.dumps(decides).encode()).hexdigest()[:24])
    return found


def saved_replies(out: Path) -> dict[str, Reply]:
    """Every rank's replies, by key."""
    folder = out / "replies"
    replies = {}
    for name in outputs.named(folder, REPLIES):
        for record in read_objects(folder / name):
            if not record.keys() >= {"key", "reply"}:
                raise UserError(f"{folder} holds a line that is no saved reply: remove it, or choose another --out")
            replies[record["key"]] = Reply(record["reply"], bool(record.get("cut_off")))
    return replies


def save_reply(out: Path, rank: int, key: str, reply: Reply) -> None:
    with open(out / f"replies/rank-{rank}.jsonl", "a", encoding="utf-8") as file:
        line = json.dumps({"key": key, "reply": reply.text, "cut_off": reply.cut_off})
        file.write("\n" + line)  # the newline goes first, to end a torn line


# Predictions: ours, and VLMEvalKit's.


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
    items, rows = read_rows(name, file)
    items = with_decimal_keys(items)
    check_complete(name, items)
    units = {item.unit for item in items[:limit]}
    kept = [index for index, item in enumerate(items) if item.unit in units]
    return [items[index] for index in kept], [rows[index]["prediction"] for index in kept]


def stored_right(name: str, file: Path) -> tuple[list[Item], list[float]]:
    """The items of a NAME.tsv, and how right each was when it was scored. Release 0.1 stored only the replies."""
    items, rows = read_rows(name, file)
    if "right" not in rows[0]:
        return items, [float(judge(item, row["prediction"])[1]) for item, row in zip(items, rows, strict=True)]
    try:
        return items, [float(row["right"]) for row in rows]
    except ValueError as error:
        raise UserError(f"{file}: the column `right` should hold numbers ({error}): evaluate again") from None


def judge_again(out: Path, name: str, bare_word: bool) -> None:
    """Bring the columns `read` and `right` of a folder's NAME.tsv up to date, unless a user has edited the file."""
    folder = Folder(out, "evaluate")
    if folder.owns(f"{name}.tsv"):
        items, rows = read_rows(kind(name), out / f"{name}.tsv")
        replies = [row["prediction"] for row in rows]
        log_probs = [json.loads(row["log probs"]) for row in rows if "log probs" in row]
        with folder.writing(f"{name}.tsv") as file:
            write_predictions(file, with_decimal_keys(items), replies, bare_word, log_probs)


def read_rows(name: str, file: Path) -> tuple[list[Item], list[Record]]:
    own_columns = [] if name in vlmevalkit.ITEM_MAKERS else ["scoring"]
    table = read_table(file, "index", "answer", "prediction", *own_columns)
    rows = [(source, evaluations.unescaped(row)) for source, row in table]
    if not rows:
        raise UserError(f"{file} has no predictions")
    if "scoring" in rows[0][1]:
        items = convert(rows, lambda row, _: [our_item(name, row)])
    else:
        items = convert(vlmevalkit.settled(rows), lambda row, _: [vlmevalkit.vlmevalkit_item(name, row, [])])
    return items, [row for _, row in rows]


def our_item(name: str, row: Record) -> Item:
    """The key is what the `answer` column says, which a user may have corrected."""
    item = Item(Question(index_cell(row["index"]), name, (row["question"],), ""), **scoring_cell(row["scoring"]))
    answer = row["answer"] if item.rule == "reward" else text_cell("answer", row["answer"])  # a reward needs none
    golds = item.golds
    if item.rule == "value" and not item.options and listed_in(row["question"]).keys() & set(golds):
        item = replace(item, options=listed_in(row["question"]))  # which release 0.2 stored only in the question
    if item.rule == "option" and not evaluations.is_beyond(answer, item.options):
        answer = option_key(answer, item.options)
    elif item.rule == "number":
        answer = str(whole_number("answer", answer))
    elif item.rule in ("open", "text", "formula"):
        golds = gold_answers(answer)
    elif item.rule == "reward" and not all(same_value(answer, judged) for judged in golds[1:]):
        raise UserError("the answer is not the one that its reward judged by: mend the data, and give --model again")
    elif item.rule in ("value", "exact") and not any(same_value(answer, was) for was in golds[:1]):
        golds = [corrected_key(answer, item.options)]
    item = replace(item, question=replace(item.question, answer=answer), golds=golds)
    return vlmevalkit.with_known_groups(name, item)


def corrected_key(answer: str, options: Mapping[str, str]) -> str:
    if options:
        return option_key(answer, options)
    if SPREADSHEETS_OWN.fullmatch(answer) or (WITH_A_COMMA.fullmatch(answer) and not THOUSANDS.fullmatch(answer)):
        raise UserError(f"the answer {answer!r} is ambiguous: write 2.5 or -2.5, or 2, 5 for two numbers")
    return answer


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


# Results.


def read_results(out: Path | None) -> Results:
    if out is None or not (out / "results.json").exists():
        return {}
    results = read_json(out / "results.json")
    if not all(isinstance(scores, dict) for scores in results.values()):
        raise UserError(f"{out / 'results.json'} is not an evaluation's: move it, or choose another --out")
    return results


def add_result(out: Path | None, results: Results, name: str, entry: dict[str, Any]) -> None:
    """To `results`, and to the folder's results.json with those that it has."""
    results |= read_results(out)
    results[name] = entry | {"reader": reading.VERSION}
    results.pop("table3", None)
    entries = [results.get(benchmark, {}) for benchmark, _ in TABLE_3]
    protocols = {tuple(each.get(flag) for flag in (*PROTOCOL, "reader")) for each in entries}
    if all(entries) and len(protocols) == 1:  # its three benchmarks are here, and were scored alike
        results["table3"] = {"score": mean(results[benchmark][metric] for benchmark, metric in TABLE_3)}
        results["table3"] |= {key: value for key, value in entries[0].items() if key == "reader"}
    if out:
        Folder(out, "evaluate").write("results.json", json.dumps(results, indent=2) + "\n")
