"""Benchmark and prediction files as people save them: the clean file's score, or the row and the cause."""

import base64
import csv
import json
import random
import sys
import zipfile
from dataclasses import replace

import pytest
from test_benchmarks import png, write_tsv

import evaluate
from cr3 import reading
from cr3.evaluation import benchmarks, scoring
from cr3.evaluation.items import Item
from cr3.evaluation.saved import read_predictions, saved_replies, stored_right, write_predictions
from helpers import write_lines
from tasks import Question

DEEP = "[" * 100_000 + "]" * 100_000
OPTIONS = {"A": "cat", "B": "dog"}
CLEAN = {  # in each, the second reply is wrong and the others are right
    "mmstar": [{"index": n, **OPTIONS, "answer": "A", "prediction": reply} for n, reply in enumerate("ABAA")],
    "mmmu": [
        {"index": n, **OPTIONS, "answer": "A", "split": "validation", "prediction": r} for n, r in enumerate("ABAA")
    ],
    "mmbench": [
        {"index": index, "A": a, "B": b, "answer": answer, "prediction": reply}
        for index, a, b, answer, reply in [
            (1, "cat", "dog", "A", "A"),
            (2, "red", "blue", "A", "B"),
            (1000001, "dog", "cat", "B", "B"),
            (1000002, "blue", "red", "B", "B"),
        ]
    ],
    "mme": [
        {"index": n, "category": "OCR", "image_path": f"OCR/{n // 2}.jpg", "answer": answer, "prediction": reply}
        for n, (answer, reply) in enumerate([("Yes", "Yes"), ("No", "Yes"), ("Yes", "Yes"), ("No", "No")])
    ],
    "hallusionbench": [
        {"index": f"VD_ocr_1_0_{n // 2}_{n % 2}", "l2-category": "VD_ocr", "answer": "Yes", "prediction": reply}
        for n, reply in enumerate(["Yes", "No", "Yes", "Yes"])
    ],
    "ocrbench": [
        {"index": n, "category": "Handwritten Mathematical Expression", "answer": "['x + 1']", "prediction": reply}
        for n, reply in enumerate(["x+1", "X + 1", "x+1", "x+1"])
    ],
}
SCORES = {"mmstar": 75, "mmmu": 75, "mmbench": 50, "mme": 125, "hallusionbench": 175 / 3, "ocrbench": 75}


def score(name, file):
    return scoring.score(name, *read_predictions(name, file))["score"]


def both_scores(name, rows, folder):
    """Functions that score the rows as VLMEvalKit's predictions, and as a benchmark's file with those replies."""
    image = base64.b64encode(png(0)).decode()
    file = write_tsv(folder / "rows.tsv", [{"question": "Which?", "image": image} | row for row in rows])
    replies = [row["prediction"] for row in rows]
    return lambda: score(name, file), lambda: scoring.score(name, benchmarks.load(name, file), replies)["score"]


def with_cell(name, column, cell):
    return [CLEAN[name][0] | {column: cell}, *CLEAN[name][1:]]


@pytest.mark.parametrize(
    ("name", "column", "cells"),
    [
        ("mmstar", "answer", ["a", "(A)", " A. ", "Ａ", "A) cat", "Cat", "\u200bA"]),
        ("mmbench", "index", ["1.0", " 1", "01"]),
        ("mmmu", "split", ["Validation ", "val"]),
        ("mme", "category", ["OCR ", "ocr", "\xa0OCR"]),
        ("mme", "image_path", ["OCR/0.jpg ", "OCR\\0.jpg"]),
        ("mme", "answer", ["yes.", " YES", "TRUE", "1"]),
        ("hallusionbench", "l2-category", ["vd ocr", "VD_ocr "]),
        ("ocrbench", "category", [" handwritten_mathematical_expression"]),
    ],
)
def test_another_spelling_gives_the_clean_score(name, column, cells, tmp_path):
    for cell in cells:
        for scored in both_scores(name, with_cell(name, column, cell), tmp_path):
            assert scored() == pytest.approx(SCORES[name]), cell


@pytest.mark.parametrize(
    ("name", "column", "cells"),
    [
        ("mmstar", "answer", ["E", "AB", "0", "A. dog", ""]),
        ("mmbench", "index", ["inf", "1.5", "1E+06", ""]),
        ("mmmu", "split", ["valdation", ""]),
        ("mme", "category", ["Colour", ""]),
        ("mme", "answer", ["maybe"]),
        ("hallusionbench", "l2-category", ["VD_orc", ""]),
        ("hallusionbench", "index", ["7"]),
        ("ocrbench", "answer", ["['x + 1'", "['']", "['x', " + DEEP + "]"]),
    ],
)
def test_a_cell_that_means_nothing_is_named(name, column, cells, tmp_path):
    for cell in cells:
        for scored in both_scores(name, with_cell(name, column, cell), tmp_path):
            with pytest.raises(ValueError, match=rf"rows.tsv:2: .*({column}|list)"):
                scored()


@pytest.mark.parametrize("name", CLEAN)
def test_a_repeated_row_is_named(name, tmp_path):
    for scored in both_scores(name, [*CLEAN[name], CLEAN[name][0]], tmp_path):
        with pytest.raises(ValueError, match="rows.tsv:6: index .* is repeated from .*rows.tsv:2"):
            scored()


@pytest.mark.parametrize("name", ["mme", "mmbench"])
def test_any_missing_partner_is_named(name, tmp_path):
    for lost in range(4):
        for scored in both_scores(name, CLEAN[name][:lost] + CLEAN[name][lost + 1 :], tmp_path):
            with pytest.raises(ValueError, match=r"rows.tsv:\d: .*missing"):
                scored()


def test_a_whole_split_that_lacks_a_rotation_is_scored_with_a_warning(tmp_path, capsys):
    first, _, rotated, _ = CLEAN["mmbench"]
    rows = [row | {"index": row["index"] + n} for row in (first, rotated) for n in range(1000)]
    assert score("mmbench", write_tsv(tmp_path / "split.tsv", rows[:-1])) == 100
    assert "split.tsv:1001: index 1000 is missing its rotation 1001000" in capsys.readouterr().err


def test_our_own_files_are_checked_too(scene_file, tmp_path):
    items = benchmarks.load("triplets", scene_file, 8)
    file = tmp_path / "ours.tsv"
    for kept, cause in ((items[:-1], "groups of 4"), (items + items[:1], "repeated")):
        write_predictions(file, kept, "A" * len(kept))
        with pytest.raises(ValueError, match=rf"ours.tsv:\d+: .*{cause}"):
            score("winoground", file)
    lowered = [replace(item, question=replace(item.question, answer=item.question.answer.lower())) for item in items]
    write_predictions(file, lowered, [item.question.answer for item in items])
    assert score("cola", file) == 100
    for cell in (DEEP, "[]", '{"unit": "1", "groups": {}, "options": {}}', "{"):
        write_tsv(file, [{"index": 1, "question": "", "answer": "A", "prediction": "A", "scoring": cell}])
        with pytest.raises(ValueError, match="ours.tsv:2: the scoring cell"):
            score("vsr", file)


def test_ten_options_and_one_that_pandas_lost(tmp_path, capsys):
    ten = {"index": 1, **{letter: f"{letter}x" for letter in "ABCDEFGHIJ"}, "answer": "J", "prediction": "J", "X": "1"}
    file = write_tsv(tmp_path / "ten.tsv", [ten, {"index": 2, **OPTIONS, "answer": "C", "prediction": "C"}])
    items, _ = read_predictions("mmstar", file)
    assert "J. Jx" in items[0].question.text and len(items[0].options) == 10
    assert score("mmstar", file) == 100 and "ten.tsv:3: the answer is C" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("later", ["A", '"A"', 'A 5"', '"A'])
@pytest.mark.parametrize("tail", [[], ["x"]])
def test_a_quote_that_is_never_closed_is_named(delimiter, later, tail, tmp_path):
    rows = [["index", "A", "B", "answer", "prediction", *tail]]
    rows += [[str(n), "cat", "dog", "A", reply, *tail] for n, reply in enumerate(["A", '"A cat', "A", later, "A"])]
    (tmp_path / "raw.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows))
    with pytest.raises(ValueError, match="raw.csv:3: a cell opens a quote"):
        score("mmstar", tmp_path / "raw.csv")


def test_a_stray_separator_and_a_doubled_column_are_named(tmp_path):
    for text, cause in (("prediction\n1,A,No, B", "raw.csv:2: it has 4 cells"), ("prediction,Answer\n1,A,A,B", "two")):
        (tmp_path / "raw.csv").write_text("index,answer," + text)
        with pytest.raises(ValueError, match=cause):
            score("mmstar", tmp_path / "raw.csv")


def test_any_reply_stays_text_and_reads_back_unchanged(scene_file, tmp_path):
    rng = random.Random(0)
    items = benchmarks.load("triplets", scene_file)
    items[0] = replace(items[0], question=replace(items[0].question, parts=("=A1",)))
    replies = ["".join(rng.choices("=+-@\t\r\n'\" ,A1", k=rng.randrange(6))) for _ in items]
    replies[:4] = ["=1+1", "It is B.", "'=x", "1\t2\t3\t4\t5\t6\t7\n2\t2\t3\t4\t5\t6\t7"]
    write_predictions(file := tmp_path / "ours.tsv", items, replies)
    with open(file, newline="") as saved:
        rows = list(csv.DictReader(saved, delimiter="\t"))
    assert not any(cell.startswith(tuple("=+-@\t\r")) for row in rows for cell in row.values())
    assert [(row["read"], row["right"]) for row in rows[:2]] == [("", "0"), ("B", "1")]
    again, read_back = read_predictions("triplets", file)
    assert read_back == replies and again[0].question.text == "=A1"


def test_a_workbook(tmp_path, monkeypatch):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("predictions")
    replies = ["= 0.5", None, "1_x000D_\n", 0]
    for row in [["Results"], [], ["Index", "A", "B", "C", "answer", "prediction"]]:
        sheet.append(row)
    for index, (answer, reply) in enumerate(zip("BACA", replies, strict=True)):
        sheet.append([float(index), 0, 0.5, 1, answer, reply])
    book.save(file := tmp_path / "saved.XLSX")
    assert read_predictions("mmstar", file)[1] == ["= 0.5", "", "1\r\n", "0"]
    assert score("mmstar", file) == 75
    file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(ValueError, match="saved.XLSX is not a sound"):
        score("mmstar", file)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match="pip install openpyxl"):
        score("mmstar", file)


def test_a_limit_applies_to_saved_predictions(tmp_path):
    file = write_tsv(tmp_path / "saved.tsv", CLEAN["mmbench"])
    evaluate.main([f"--score=mmbench={file}", "--limit=1", f"--out={tmp_path}/out"])
    scores = json.loads((tmp_path / "out/results.json").read_text())["mmbench"]
    assert (scores["score"], scores["questions"], scores["limit"]) == (100, 2, 1)


WINOGROUND = {"id": 0, "caption_0": "a", "caption_1": "b", "image_0": "x", "image_1": "y"}
TALLYQA = {"question_id": 1, "image": "x.png", "question": "How many?", "answer": 2, "issimple": True}
MMVP = "Index,Question,Options,Correct Answer\n"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("cola", '[[null, "a", "y.png", "b"]]', "item 1: the first URL"),
        ("cola", '[["x.png", null, "y.png", "b"]]', "item 1: the first caption"),
        ("cola", '["abcd"]', "item 1: a row should be a list"),
        ("mmvp", MMVP + "inf,Q,(a) x (b) y,(a)", ":2: the index"),
        ("mmvp", MMVP + "1,Q,(a) x (b) y,(a)", ":2: .*pairs"),
        ("mmvp", MMVP + "1,Q,(a) x (b) y,(a)\n" * 2, ":3: index 1 is repeated"),
        ("vsr", '{"image": "x.png", "caption": "a", "label": 2}', ":1: the label"),
        ("tallyqa", json.dumps([TALLYQA | {"issimple": "perhaps"}]), "item 1: the issimple"),
        ("tallyqa", json.dumps([TALLYQA] * 2), "item 2: question_id 1 is repeated"),
        ("winoground", json.dumps([WINOGROUND] * 2), "item 2: id 0 is repeated"),
        ("winoground", json.dumps(WINOGROUND | {"image_0": None}), ":1: the image"),
        *((name, DEEP, ".*nested") for name in ("cola", "vsr", "tallyqa", "winoground", "triplets")),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_benchmark_file_is_named(name, text, cause, tmp_path):
    (tmp_path / "rows.txt").write_text(text)
    with pytest.raises(ValueError, match=f"rows.txt.*{cause}"):
        benchmarks.load(name, tmp_path / "rows.txt")


def test_a_broken_zip_or_parquet_file_is_named(tmp_path):
    write_lines(tmp_path / "examples.jsonl", [WINOGROUND])
    with zipfile.ZipFile(tmp_path / "images.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images/x.png", png(0))
    whole = (tmp_path / "images.zip").read_bytes()
    (tmp_path / "test.parquet").write_bytes(whole)
    for data in (whole, whole[:-30], whole[:44] + bytes(9) + whole[53:]):  # without y.png; cut short; damaged
        (tmp_path / "images.zip").write_bytes(data)
        with pytest.raises(SystemExit, match="images.zip (is not a sound|does not hold)"):
            evaluate.main(["--model=unused", f"--benchmark=winoground={tmp_path}"])
    with pytest.raises(ValueError, match="test.parquet is not a sound"):
        benchmarks.load("winoground", tmp_path / "test.parquet")


def test_other_json_in_the_folder_is_named(scene_file, tmp_path):
    file = write_tsv(tmp_path / "saved.tsv", CLEAN["mmstar"])
    for text in (DEEP, "[1]", "{"):
        (tmp_path / "results.json").write_text(text)
        with pytest.raises(SystemExit, match="results.json"):
            evaluate.main([f"--score=mmstar={file}", f"--out={tmp_path}"])
        assert (tmp_path / "results.json").read_text() == text
    (tmp_path / "replies").mkdir()
    (tmp_path / "replies/rank-0.jsonl").write_text('{"note": "mine"}')
    with pytest.raises(ValueError, match="replies holds a line"):
        saved_replies(tmp_path)


def test_a_hint_or_an_option_that_reads_nan_is_none(tmp_path):
    row = {"index": 1, "question": "Round?", "hint": "nan", "A": "Yes", "B": "None", "C": "NaN", "D": " nan"}
    row |= {"answer": "A", "image": base64.b64encode(png(0)).decode()}
    [item] = benchmarks.load("mmstar", write_tsv(tmp_path / "rows.tsv", [row]))
    assert item.question.text.startswith("Question: Round?\nOptions:\nA. Yes\nB. None\nPlease")


@pytest.mark.parametrize(
    ("keys", "letters"),
    [("0 3", "AD"), ("1 4", "AD"), ("2 5.0", "AD"), ("A 5", "AD"), ("2 3", None), ("A 2", None), ("0 4", None)],
)
def test_numeric_keys_are_read_only_if_the_file_settles_them(keys, letters, tmp_path):
    options = dict(zip("ABCD", "2345", strict=True))
    rows = [{"index": n, **options, "answer": key, "prediction": "AD"[n]} for n, key in enumerate(keys.split())]
    for scored in both_scores("mmstar", rows, tmp_path):
        if letters:
            assert scored() == 100
        else:
            with pytest.raises(ValueError, match=r"rows.tsv:\d: the answer is"):
                scored()


def test_a_decimal_comma_is_read_unless_the_file_leaves_it_open(tmp_path):
    def scores(*pairs):
        rows = [{"index": n, "split": "dev", "answer": key, "prediction": said} for n, (key, said) in enumerate(pairs)]
        return both_scores("mmmu", rows, tmp_path)

    for scored in scores(("2,5", "It is 2.5."), ("0,125 m", "1/8"), ("['-1,5']", "-1,5"), ("2,5", "25")):
        assert scored() == 75
    for scored in scores(("1,250", "1250"), ("0.5", "1/2")):
        assert scored() == 100
    for scored in scores(("1\xa0234,5", "1234.5")):
        assert scored() == 100
    for key in ("(2.5)", "25-", "#DIV/0!"):
        for scored in scores((key, "-2.5")):
            with pytest.raises(ValueError, match="rows.tsv:2: the answer is"):
                scored()
    for other in ("0.5", "1,250"):
        for scored in scores(("2,5", "2.5"), (other, "1")):
            with pytest.raises(ValueError, match="rows.tsv:2: the comma of the answer '2,5'"):
                scored()


def edited(file, **cells):
    with open(file, newline="", encoding="utf-8") as stream:
        return write_tsv(file, [row | cells for row in csv.DictReader(stream, delimiter="\t")])


@pytest.mark.parametrize(
    ("rule", "options", "was", "now", "reply"),
    [
        ("value", {}, "3", "4", "four"),
        ("value", OPTIONS, "A", "dog", "Answer: B"),
        ("exact", {}, "Yes", "No", "No"),
        ("open", {}, "3", "['4', '5']", "It is 5."),
        ("text", {}, "cat", "dog", "A dog."),
        ("option", OPTIONS, "A", "b", "B"),
    ],
)
def test_an_edited_answer_counts_and_the_stored_verdict_stays(rule, options, was, now, reply, tmp_path):
    item = Item(Question("1", "own", ("?",), was), "1", {"accuracy": ""}, options, rule, [was])
    write_predictions(file := tmp_path / "ours.tsv", [item], [reply])
    assert score("questions", file) == 0
    assert score("questions", edited(file, answer=now)) == 100
    assert stored_right("questions", file)[1] == [0]


@pytest.mark.parametrize(("reply", "expected"), [("Answer: A", 100), ("50%", 100), ("0.5", 0)])
def test_release_0_2s_options_are_taken_from_the_question(reply, expected, tmp_path):
    question = Question("1", "own", ("Which?\nA. 50%\nB. 0.5",), "A")
    item = Item(question, "1", {"accuracy": ""}, {}, "value", ["A", "50%", "A. 50%"])
    write_predictions(file := tmp_path / "ours.tsv", [item], [reply])
    assert score("questions", file) == expected


def test_an_edited_answer_is_refused_where_a_reward_has_judged(tmp_path):
    item = Item(Question("1", "own", ("?",), "3"), "1", {"accuracy": ""}, {}, "reward", ["4", "3"], {"accuracy": 0})
    write_predictions(file := tmp_path / "ours.tsv", [item], ["4"])
    assert score("questions", file) == 0
    with pytest.raises(ValueError, match="ours.tsv:2: the answer is not the one that its reward judged by"):
        score("questions", edited(file, answer="4"))


def test_scoring_a_folder_again_notes_the_reader_and_renews_the_stored_verdicts(tmp_path):
    item = Item(Question("1", "vsr", ("?",), "Yes"), "1", {"accuracy": ""}, {"Yes": "", "No": ""})
    write_predictions(file := tmp_path / "vsr.tsv", [item], ["Yes, it is."], bare_word=True, log_probs=[{"Yes": -1}])
    assert stored_right("vsr", file)[1] == [0]
    evaluate.main([f"--score=vsr={file}", f"--out={tmp_path}"])
    entry = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))["vsr"]
    assert (entry["score"], entry["reader"], stored_right("vsr", file)[1]) == (100, reading.VERSION, [1])
    assert '{""Yes"": -1}' in file.read_text(encoding="utf-8")
