"""Benchmark files and scoring rules, against official scores and small cases worked out by hand."""

import base64
import csv
import io
import json
import re
import shutil
import zipfile

import pytest
from pytest import approx

import evaluate
import tasks
from cr3.evaluation import benchmarks, files, loaders, saved, scoring
from cr3.evaluation.saved import read_predictions, write_predictions
from cr3.reading.rules import read_option
from cr3.reading.values import YES_NO
from cr3.report.comparison import intervals
from helpers import write_lines
from oracle import noise

ANIMALS = {"A": "The dog is on the rug", "B": "The cat is on the mat", "C": "12", "D": "12.5"}
ORDER = {"First": "", "Second": ""}


def png(seed):
    noise(40, 30, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tsv(file, rows):
    with open(file, "w", newline="") as out:
        writer = csv.DictWriter(out, list(dict.fromkeys(key for row in rows for key in row)), delimiter="\t")
        writer.writeheader()
        writer.writerows(rows)
    return file


@pytest.mark.parametrize(
    ("options", "label", "replies"),
    [
        (
            ANIMALS,
            "A",
            [
                "A.",
                " a",
                "**A**",
                "Option A",
                "A is right",
                "Answer: A",
                "The answer is A because of the rug.",
                "the dog is on the rug.",
            ],
        ),
        (
            ANIMALS,
            "B",
            [
                "(b)",
                "B. The cat is on the mat",
                "<think>A?</think><answer>B</answer>",
                "<think>A?</think>B",
                "I pick (B), the one with a cat in it",
                "A is wrong, so the answer is (b).",
                "A cat, so B",
                "B. A cat is there",
                "B\nSince the image shows a cat",
            ],
        ),
        (ANIMALS, "D", ["12.5", "It is 12.5."]),
        (
            ANIMALS,
            None,
            [
                "",
                "A or B",
                "The answer is A or B",
                "A. dog B. cat",
                "A cat sleeps",
                "E",
                "112",
                "<think>A",
                "<answer>A",
                "<answer>A</answer><answer>B</answer>",
                "The answer is clearly unknown",
                "The answer is a dog",
            ],
        ),
        (ORDER, "Second", ["The second image", "<answer>second</answer>", "Image 2.", "2nd"]),
        (ORDER, None, ["First or Second", "Neither"]),
        (YES_NO, "No", ["No.", "**no**", "No, it is not."]),
        (YES_NO, None, ["Yes and no", "Nothing"]),
    ],
)
def test_reading_an_option(options, label, replies):
    assert {reply: read_option(reply, options) for reply in replies} == dict.fromkeys(replies, label)


def test_group_scores_unreadable_replies_and_the_bare_word_rule(scene_file):
    items = benchmarks.load("triplets", scene_file, limit=13)  # rounded up to four triplets
    assert [item.question.answer for item in items] == ["A", "B", "First", "Second"] * 4
    replies = "A. B First Second  A B First First  A A First Second  A B hmm Second".split()
    scores = scoring.score("triplets", items, replies)
    assert (
        scores.items()
        >= {"text": 75, "image": 50, "group": 25, "score": 25, "unreadable": 6.25, "chose_A": 62.5}.items()
    )
    assert (scores["score_low"], scores["score_high"]) == approx((4.56, 69.94), abs=0.01)  # Wilson's, for 1 of 4
    assert scoring.score("triplets", items, replies, bare_word=True)["group"] == 0
    assert scoring.score("triplets", items, ["A", "A", "First", "First"] * 4)["text"] == 0


def test_a_difference_is_paired(tmp_path):
    questions = [tasks.Question(str(n), "", (), "Yes") for n in range(400)]
    items = [scoring.Item(question, question.id, {"accuracy": ""}, YES_NO) for question in questions]
    for name, right in {"first": 200, "same": 200, "second": 220}.items():
        (out := tmp_path / name).mkdir()
        write_predictions(out / "vsr.tsv", items, ["Yes"] * right + ["No"] * (400 - right))
        evaluate.main([f"--score=vsr={out}/vsr.tsv", f"--out={out}"])

    def gap(name):
        return list(map(float, re.findall(r"[-+][\d.]+", intervals("vsr", tmp_path / name, tmp_path / "first")[1])))

    assert gap("same") == [0, 0, 0]
    assert gap("second") == approx([5, 2.86, 7.14], abs=0.3)  # ±1.96 √(.05 × .95 / 400)


def test_winoground_in_each_form_and_cola(tmp_path):
    import pyarrow.parquet

    row = {
        "id": 0,
        "caption_0": "dog bites man",
        "caption_1": "man bites dog",
        "image_0": "ex_0_img_0",
        "image_1": "ex_0_img_1",
    }
    for form in ("loose", "zip", "parquet"):
        (tmp_path / form / "data").mkdir(parents=True)
        write_lines(tmp_path / form / "data/examples.jsonl", [row])
    with zipfile.ZipFile(tmp_path / "zip/data/images.zip", "w") as archive:
        for n in (0, 1):
            archive.writestr(f"images/ex_0_img_{n}.png", png(n))
        archive.extractall(tmp_path / "loose/data")
    table = pyarrow.Table.from_pylist([row | {f"image_{n}": {"bytes": png(n), "path": ""} for n in (0, 1)}])
    pyarrow.parquet.write_table(table, tmp_path / "parquet/data/test-00000-of-00001.parquet")
    cola = [
        ["https://example.org/ex_0_img_0.png", row["caption_0"], "https://example.org/ex_0_img_1.png", row["caption_1"]]
    ]
    (tmp_path / "loose/data/COLA_multiobjects_matching_benchmark.json").write_text(json.dumps(cola))
    for name, form in [("winoground", "loose"), ("winoground", "zip"), ("winoground", "parquet"), ("cola", "loose")]:
        questions = [item.question for item in benchmarks.load(name, tmp_path / form)]
        shown = [
            [[png(0), png(1)].index(i if isinstance(i, bytes) else i.read_bytes()) for i in q.images] for q in questions
        ]
        assert shown == [[0], [1], [0, 1], [0, 1]] and [q.answer for q in questions] == ["A", "B", "First", "Second"]
        assert (
            all("A. dog bites man\nB. man bites dog" in q.text for q in questions[:2])
            and "man bites dog" in questions[3].text
        )


def test_vlmevalkit_files(tmp_path):
    one, two = (base64.b64encode(png(n)).decode() for n in (0, 1))
    rows = [
        {"index": 1, "image": one, "question": "Which?", "hint": "Look.", "A": "None", "B": "NA", "answer": "A"},
        {"index": 2, "image": two, "question": "And?", "A": "x", "B": "y", "answer": "A"},
        {"index": 3, "image": "", "question": "No image", "A": "x", "B": "y", "answer": "A"},
        {"index": 1000001, "image": "1", "question": "Which?", "A": "NA", "B": "None", "answer": "B"},
        {"index": 1000002, "image": "2", "question": "And?", "A": "y", "B": "x", "answer": "B"},
    ]
    write_tsv(tmp_path / "MMBench_DEV_EN.tsv", rows)
    items = benchmarks.load("mmbench", tmp_path)
    assert (
        items[0].question.text == "Hint: Look.\nQuestion: Which?\nOptions:\nA. None\nB. NA\n"
        "Please select the correct answer from the options above. \n"
    )
    assert [item.question.images for item in items] == [[png(0)], [png(1)]] * 2
    assert scoring.score("mmbench", items, "AABA").items() >= {"score": 50, "accuracy": 75}.items()
    assert scoring.score("mmstar", benchmarks.load("mmstar", tmp_path / "MMBench_DEV_EN.tsv"), "AABA")["score"] == 75
    rows = [
        {
            "index": 1,
            "image": str([one, two]),
            "question": "Is <image 2> it?",
            "A": "<image 1>",
            "B": "no",
            "answer": "A",
            "split": "dev",
        },
        {"index": 2, "image": one, "question": "How much?", "answer": "['24/7', '3.43']", "split": "validation"},
    ]
    items = benchmarks.load("mmmu", write_tsv(tmp_path / "m.tsv", rows))
    assert items[0].question.parts[:4] == ("Question: Is ", png(1), " it?\nOptions:\nA. ", png(0))
    assert scoring.score("mmmu", items, ["B", "About 3.43."]).items() >= {"score": 100, "dev": 0}.items()


@pytest.mark.parametrize("name", [name for name in benchmarks.BENCHMARKS if name != "questions"])
def test_a_missing_data_set_says_where_to_get_it(name, tmp_path):
    with pytest.raises(SystemExit, match="Get the data from .* holds"):
        evaluate.main(["--model", "unused", "--benchmark", f"{name}={tmp_path}"])


def test_real_cola_vsr_and_tallyqa_files(real_data):
    assert len(loaders.cola(next(real_data.glob("cola/**/COLA_multi*.json")))) == 4 * 210
    vsr = loaders.vsr(files.find(real_data / "vsr", *benchmarks.BENCHMARKS["vsr"].files))
    assert scoring.score("vsr", vsr, ["Yes"] * len(vsr))["score"] == approx(100 * 1181 / 2195)
    for kind, count in (("simple", 155), ("complex", 149)):
        items = loaders.tallyqa(file := real_data / f"tallyqa/benchmark_{kind}.json")
        zeros = sum(row["answer"] == 0 for row in json.loads(file.read_text()))
        assert (
            scoring.score("tallyqa", items, ["There are zero, not 3."] * count)[kind] == approx(100 * zeros / count)
            and zeros
        )
    with pytest.raises(ValueError, match="218 image.s. are missing"):
        benchmarks.load("cola", real_data / "cola")


@pytest.mark.parametrize(
    ("delimiter", "encoding", "title", "header"),
    [
        (";", "utf-8-sig", "MMVP;;;\r\n\r\n", str.upper),
        ("\t", "utf-16", "", str.lower),
        (",", "utf-8", "", lambda h: h.replace("Index", "lndex")),
    ],
)
def test_mmvp_as_a_spreadsheet_saves_it(real_data, tmp_path, delimiter, encoding, title, header):
    first, *rows = csv.reader((real_data / "mmvp/Questions.csv").read_text().splitlines())
    with open(tmp_path / "Questions.csv", "w", encoding=encoding, newline="") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([map(header, first), *rows, [""] * 4])
    shutil.copytree(real_data / "mmvp/MMVP Images", tmp_path / "MMVP_Images")
    resaved, clean = (
        [(saved.keys([i.question], None, {}), i.unit, i.question.answer) for i in benchmarks.load("mmvp", f)]
        for f in (tmp_path, real_data / "mmvp")
    )
    assert resaved == clean and len(clean) == 300 and len({unit for _, unit, _ in clean}) == 150


def test_official_scores_are_reproduced(real_data, tmp_path):
    stems = {"mme": "MME", "hallusionbench": "HallusionBench", "ocrbench": "OCRBench"}
    evaluate.main(
        [
            f"--out={tmp_path}",
            *(f"--score={n}={real_data}/vlmevalkit_predictions/{f}_vila13b.tsv" for n, f in stems.items()),
        ]
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert [results["mme"][key] for key in ("score", "perception", "reasoning")] == approx(
        [1725.75380, 1436.82523, 288.92857]
    )
    assert [results["hallusionbench"][key] for key in ("aAcc", "fAcc", "qAcc")] == approx(
        [58.04416, 28.61272, 28.13187]
    )
    assert results["ocrbench"]["score"] == approx(45.8)


def toolkit_reads(reply, options):
    """VLMEvalKit's rules without its judge."""
    words = re.sub(r"[.()\[\],:;!*#{}]", " ", reply).split()
    letters = [letter for letter in options if letter in words]
    if len(letters) == 1 and words.index(letters[0]) > len(words) - 5:
        return letters[0]
    if (match := re.search(r"(?i)answer is\s+\**([A-D])", reply)) and match[1].upper() in options:
        return match[1].upper()
    quoted = [letter for letter, text in options.items() if text.lower() in reply.lower()]
    return quoted[0] if len(quoted) == 1 and len(reply) <= 2 * sum(map(len, options.values())) else None


def test_mmmu_replies_are_read_as_the_toolkit_reads_them_and_more(real_data):
    items, replies = read_predictions("mmmu", real_data / "vlmevalkit_predictions/MMMU_DEV_VAL_qwenchat.tsv")
    pairs = [(item, reply) for item, reply in zip(items, replies, strict=True) if item.options]
    theirs = [toolkit_reads(reply, item.options) for item, reply in pairs]
    ours = [scoring.judge(item, reply)[0] for item, reply in pairs]
    assert all(one == other for one, other in zip(ours, theirs, strict=True) if one and other)
    assert sum(map(bool, ours)) > sum(map(bool, theirs)) + 30

    right = 0
    for item, reply in zip(items, replies, strict=True):
        gold = item.question.answer
        read = toolkit_reads(reply, item.options or {"A": gold, "B": "Other Answers"})
        is_right = read == (gold if item.options or re.fullmatch("[A-Z]", gold) else "A")
        right += is_right and "validation" in item.groups
        assert item.options or not read or scoring.judge(item, reply)[1] == is_right
    assert right == 273 and round(9 * scoring.score("mmmu", items, replies)["score"]) == 281
