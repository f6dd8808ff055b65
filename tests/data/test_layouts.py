"""Questions in other projects' layouts and formats, and files that are none."""

import base64
import csv
import io
import json
import re
import resource
import struct

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, PngImagePlugin

import ask
from cr3.data import dataset, image_digests
from cr3.data.dataset import fingerprint, read_data
from cr3.data.images import digest_image, load_image
from cr3.filtering import shards
from helpers import FORKS, write_lines
from oracle import noise

ASKED = 'Wie groß, "ca.";\nin m?'
ANSWERS = ["3", "2.50", "rot"]


@pytest.fixture
def folder(tmp_path):
    for n in range(3):
        noise(8, 8, n).save(tmp_path / f"{n}.png")
    return tmp_path


def save(file, rows):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".csv":
        with open(file, "w", newline="") as out:
            csv.writer(out).writerows([list(rows[0]), *(row.values() for row in rows)])
    elif file.suffix == ".json":
        file.write_text(json.dumps(rows, indent=1))
    else:
        write_lines(file, rows)
    return file


def reading(file, **options):
    """What each row shows, with images as their digests, and what it accepts."""
    rows, digests = read_data(file, **options)
    return [([digests.get(part, part) for part in row.parts], row.answers, row.system) for row in rows]


def one(folder, **record):
    return read_data(write_lines(folder / "one.jsonl", [record]))[0][0]


def user(content):
    return {"role": "user", "content": content}


TEXT = {"type": "text", "text": ASKED}
LAYOUTS = {
    "ours": lambda image, answer: {"images": [image], "prompt": ASKED, "answer": answer},
    "capitals": lambda image, answer: {"Image": image, "Question": ASKED, "Ground Truth": answer},
    "r1-v": lambda image, answer: {
        "image": image,
        "problem": ASKED,
        "solution": f"<think>Hm.</think>\n<answer> {answer} </answer>",
    },
    "easyr1": lambda image, answer: {"images": [image], "problem": f"<image>{ASKED}", "answer": answer},
    "vlm-r1": lambda image, answer: {
        "image": image,
        "conversations": [{"from": "human", "value": f"<image>{ASKED}"}, {"from": "gpt", "value": answer}],
    },
    "trl": lambda image, answer: {"images": [image], "prompt": [user([{"type": "image"}, TEXT])], "answer": answer},
    "trl, inline": lambda image, answer: {
        "prompt": [user([{"type": "image", "image": image}, TEXT])],
        "completion": [{"role": "assistant", "content": [{"type": "text", "text": answer}]}],
    },
    "verl": lambda image, answer: {
        "prompt": [user(f"<image>{ASKED}")],
        "images": [image],
        "reward_model": {"style": "rule", "ground_truth": answer},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_asks_the_same(folder, layout):
    paths = [f"{n}.png" for n in range(3)]
    contents = [(folder / path).read_bytes() for path in paths]
    cases = {
        "paths.jsonl": paths,
        "paths.json": paths,
        "paths.csv": paths,
        "paths.parquet": [{"bytes": None, "path": path} for path in paths],
        "embedded.parquet": [{"bytes": content, "path": "gone.png"} for content in contents],
        "embedded.jsonl": [f"data:image/png;base64,{base64.b64encode(content).decode()}" for content in contents],
    }
    if layout == "verl":
        del cases["paths.csv"]
    expected = [([digest_image(folder / f"{n}.png"), ASKED], (ANSWERS[n],), "") for n in range(3)]
    fingerprints = set()
    for name, images in cases.items():
        file = save(folder / name, list(map(LAYOUTS[layout], images, ANSWERS)))
        assert reading(file) == expected, name
        fingerprints.add(fingerprint(*read_data(file)))
    assert len(fingerprints) == 1


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", ["", "sep=;\r\n", "[draft] Question\r\n\r\n"])
def test_a_spreadsheets_export(folder, separator, above):
    text = io.StringIO()
    rows = [["Image ", "Prompt", "ANSWER", ""], ["0.png", ASKED, "007", ""], [""] * 4, ["", "No image?", "['a' 'b']"]]
    csv.writer(text, delimiter=separator).writerows(rows)
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "sheet.csv").write_bytes((above + text.getvalue()).encode(encoding))
        first = ([digest_image(folder / "0.png"), ASKED], ("007",), "")
        assert reading(folder / "sheet.csv") == [first, (["No image?"], ("a", "b"), "")]


def test_parts_of_a_data_set_and_parquets_numbers(folder):
    for name, answer in (("train-1", 2.5), ("train-0", 3.0), ("test-0", 9)):
        save(folder / f"{name}.parquet", [{"id": 0, "task": 0, "problem": "?", "answer": answer}])
    rows, _ = read_data(folder / "train-*.parquet")
    assert [(row.id, row.task, row.answer) for row in rows] == [("0", "0", "3"), ("0", "0", "2.5")]


def test_markers_system_and_answers(folder):
    first, second = folder / "0.png", folder / "1.png"
    row = one(folder, images=["0.png", "1.png"], prompt="Is <image> in <image>", answer=["yes", 1], system="Be brief.")
    assert (row.parts, row.answers, row.system) == (("Is ", first, " in ", second), ("yes", "1"), "Be brief.")
    chat = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, user("Where?")]
    row = one(folder, image="0.png", prompt=chat, solution=[0, 0, 4, 4.5])
    assert (row.parts, row.answers, row.system) == ((first, "Where?"), ("[0, 0, 4, 4.5]",), "Be brief.")

    row = one(folder, images=[], prompt="What is SVG's <image>?", answer="a tag", Task="mine", system=[1])
    assert (row.parts, row.task, row.system) == (("What is SVG's <image>?",), "mine", "")
    with pytest.raises(ValueError, match="places 2 image.*has 1"):
        one(folder, images=["0.png"], prompt="<image> or <image>?", answer="a")


def test_a_columns_role_holds_for_the_whole_file(folder):
    worked = {"question": "?", "answer": "6", "solution": "Three twos."}
    for blank in ({"answer": None}, {"answer": ""}):
        with pytest.raises(ValueError, match='a.jsonl:2: "answer" is empty'):
            read_data(write_lines(folder / "a.jsonl", [worked, worked | blank]))
    joined = [worked, {"Problem": "2?", "ground_truth": 2}, {"messages": [user("3?"), {"from": "gpt", "value": "3"}]}]
    joined.append({"query": "4?", "response": "4"})
    found = reading(write_lines(folder / "a.jsonl", joined))
    assert found == [(["?"], ("6",), ""), (["2?"], ("2",), ""), (["3?"], ("3",), ""), (["4?"], ("4",), "")]


def test_letter_case_makes_no_new_task(folder):
    names = ["counting", "Counting", "Counting ", "OCR", "COUNTING"]
    rows, _ = read_data(write_lines(folder / "a.jsonl", [ROW | {"task": name} for name in names]))
    assert [row.task for row in rows] == ["Counting", "Counting", "Counting", "OCR", "Counting"]


def test_the_fingerprint_covers_all_that_is_asked(folder):
    plain = {"images": ["0.png"], "prompt": "ab", "answer": "1", "level": 1}
    changes = [{}, {"prompt": "a<image>b"}, {"prompt": "ab<image>"}, {"system": "s"}, {"answer": ["1", "2"]}]

    def of(change, own_columns=False):
        rows, digests = read_data(write_lines(folder / "f.jsonl", [plain | change]))
        return fingerprint(rows, digests, dataset.for_a_reward(rows) if own_columns else None)

    assert len({of(change) for change in changes}) == len(changes)
    assert of({"level": 2}) == of({}) and of({"level": 2}, True) != of({}, True)
    assert of({"id": 7, "images": ["./0.png"]}, True) == of({}, True)


def test_objects_of_rows(folder):
    pairs = {str(n): {"filename": "0.png", "caption": f"true {n}", "negative_caption": f"false {n}"} for n in range(40)}
    (folder / "sugar.json").write_text(json.dumps(pairs, indent=4))
    rows, _ = read_data(folder / "sugar.json")
    assert all(f"{row.answer}. true {row.id}\n" in row.text and row.images == [folder / "0.png"] for row in rows)
    assert 12 <= sum(row.answer == "A" for row in rows) <= 28
    assert '"filename" as image, "caption" as caption, "negative_caption" as neg_caption\n' in dataset.describe(
        folder, rows
    )

    (folder / "authors.json").write_text(json.dumps({"7": {"shard": 5, "pos cap": "a", "neg cap": "b"}}))
    with pytest.raises(ValueError, match="cr3 filter --source"):
        read_data(folder / "authors.json")
    (folder / "shard-5").mkdir()
    image, neg_image = (folder / "0.png").rename(folder / "shard-5/7.image"), folder / "shard-5/7.neg_image"
    (folder / "1.png").rename(neg_image)
    [row], _ = read_data(folder / "authors.json")
    assert (row.image, row.caption, row.neg_image, row.neg_caption) == (image, "a", neg_image, "b")


ROW = {"problem": "?", "answer": "1"}
REFUSALS = [
    ("a.json", json.dumps({"version": 1, "data": [ROW]}, indent=1), 'holds a list under "data"'),
    ("a.json", {"problem": {"0": "?"}, "answer": {"0": "1"}}, "save it by row"),
    ("a.json", json.dumps({"a": 1, "b": 2}, indent=1), 'columns are "a", "b"; a question needs'),
    ("a.json", json.dumps([ROW, ROW], indent=1)[:-1] + ",]", r"a.json:\d+: not valid JSON"),
    ("a.json", json.dumps(ROW, indent=1) * 2, "a second JSON value"),
    ("a.jsonl", "[1]\n[2]\n", "in all 2 rows: expected a JSON object"),
    ("a.jsonl", ROW | {"img": "0.png"}, '"img" seems to hold an image'),
    ("a.jsonl", ROW | {"videos": ["a.mp4"]}, "holds a video"),
    ("a.jsonl", ROW | {"image": "https://example.invalid/a.png"}, "is a URL"),
    ("a.jsonl", ROW | {"image": "QUJD" * 2000}, "if it is base64"),
    ("a.jsonl", ROW | {"image": "0.png", "problem": "<image><image>"}, "places 2 image.*has 1"),
    ("a.jsonl", ROW | {"problem": [user("a"), user("c")]}, "must take turns"),
    ("a.jsonl", ROW | {"answer": []}, '"answer" is empty'),
    ("a.jsonl", ROW | {"answer": {"x": 1}}, "--reward"),
    ("a.jsonl", ROW | {"answer": "<answer>1</answer><answer>2</answer>"}, "not one answer block"),
    ("a.jsonl", {"problem": "?", "target": 1}, 'missing answer among "problem", "target"'),
    ("a.csv", 'prompt,answer\n"Open,1\nNext,2\n', "a.csv:2: a cell opens a quote"),
    ("a.csv", 'prompt,answer\n"a\nb",1\nRed, or blue?,2\n', "a.csv:4: it has 3 cells under 2 columns"),
    ("a.csv", "prompt,answer,answer\n?,1,2\n", 'two columns are named "answer"'),
    ("a.csv", "prompt,answer\n", "is empty"),
    ("a.xlsx", "PK", "is a workbook"),
    ("a.parquet", "PAR1", "not a sound Parquet file"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_anything_else_gets_one_true_sentence(folder, name, content, message):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=message) as error:
        read_data(folder / name)
    assert str(error.value).count("\n") <= 1 and ("not valid" in str(error.value)) == ("not valid" in message)


@pytest.mark.parametrize("shape", ["NEST", '{"7": {"pos cap": NEST}}', '{"a": NEST}\n{"a": 1}'])
def test_deep_json_is_refused(folder, shape):
    (folder / "deep.json").write_text(shape.replace("NEST", "[" * 200_000 + "]" * 200_000))
    with pytest.raises(ValueError, match="deep.json:1: JSON that is nested too deeply"):
        read_data(folder / "deep.json")
    with pytest.raises(ValueError, match="nested too deeply"):
        shards.find_shards(str(folder / "deep.json"))
    assert one(folder, **ROW, mine=json.loads("[" * 99 + "]" * 99)).answer == "1"


def test_malformed_exif_is_passed_over_and_a_readable_orientation_applied(tmp_path):
    image = noise(8, 4)
    not_hex = PngImagePlugin.PngInfo()
    not_hex.add_text("Raw profile type exif", "\nexif\n  4\nzzzz")
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")  # a text resolution
    turned_and_odd = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + b"\0\0\0\0"
    image.save(tmp_path / "a.png", exif=b"no header here")
    image.save(tmp_path / "b.webp", exif=b"II*\0\x08", lossless=True)
    image.save(tmp_path / "c.png", pnginfo=not_hex)
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "d.png", exif=turned_and_odd)
    for file in tmp_path.iterdir():
        loaded = load_image(file)
        assert loaded.tobytes() == image.tobytes() and not loaded.getexif(), file


def refuse_under_a_memory_cap(file):
    with open("/proc/self/statm") as status:
        cap = int(status.read().split()[0]) * resource.getpagesize() + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    message = re.escape(f"{file} cannot be used (10900x10900 pixels need 2.4 GB")
    with pytest.raises(SystemExit, match=message):
        ask.main(["--model", "never loaded", "--image", str(file), "--prompt", "?"])
    assert re.match(message, str(image_digests.look_up_or_decode({}, file)))


def test_an_image_too_large_for_the_memory_is_refused_by_name(tmp_path):
    Image.new("1", (10900, 10900)).save(tmp_path / "large.png")
    process = FORKS.Process(target=refuse_under_a_memory_cap, args=[tmp_path / "large.png"])
    process.start()
    process.join()
    assert process.exitcode == 0
