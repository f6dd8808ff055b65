"""Questions whose pictures, options, history or answers lie outside the prompt, and answers that match by value."""

import base64
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from test_layouts import folder, save, user  # noqa: F401

import tasks
import train
from cr3.data.dataset import read_data
from cr3.data.images import digest_image, load_image
from cr3.data.rows import Reading
from cr3.evaluation import benchmarks, scoring
from cr3.model.prompts import Processor
from cr3.reading.values import in_tags
from helpers import write_lines
from oracle import noise

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.fixture
def in_folder(folder, monkeypatch):  # noqa: F811
    monkeypatch.chdir(folder)


def rows_of(name, *records):
    return read_data(save(Path(name), list(records)))[0]


def shown(question):
    return "".join(part if isinstance(part, str) else f"[{part.name}]" for part in question.parts)


def reply(content):
    return {"role": "assistant", "content": content}


@pytest.mark.parametrize(
    ("record", "asks", "accepts"),
    [
        ({"query": "<image>Which?", "response": "red", "images": ["0.png"]}, "[0.png]Which?", "red"),
        ({"instruction": "Name", "input": "it.", "output": "red", "image": "0.png"}, "[0.png]Name\nit.", "red"),
        ({"file_name": "0.png", "question": "Which?", "answer": "red"}, "[0.png]Which?", "red"),
        ({"Image 2": "1.png", "image": "0.png", "question": "Same?", "answer": "no"}, "[1.png][0.png]Same?", "no"),
        ({"left_image": "1.png", "right_image": "0.png", "question": "?", "answer": "no"}, "[1.png][0.png]?", "no"),
        (
            {"image_1": "0.png", "image_2": "1.png", "question": "<image 2> or <image 1>", "answer": "no"},
            "[1.png] or [0.png]",
            "no",
        ),
        ({"messages": [user("A: <img>1.png</img> B: <img>0.png</img>"), reply("x")]}, "A: [1.png] B: [0.png]", "x"),
        (
            {"image_2": "1.png", "image_1": "0.png", "question": "<image 1><image 2>?", "answer": "x"},
            "[0.png][1.png]?",
            "x",
        ),
        ({"image": "0.png", "image2": {"path": "1.png"}, "question": "?", "answer": "x"}, "[0.png][1.png]?", "x"),
        ({"question": "?", "answers": [{"answer": "x"}, {"answer": "x"}]}, "?", "x"),
        ({"question": "?", "choices": ["Bb", "BB", "bb"], "answer": "Bb"}, "?\nA. Bb\nB. BB\nC. bb", "A"),
        ({"question": "In ![](0.png)?", "answer": "x"}, "In [0.png]?", "x"),
        (
            {"messages": [user("Find <ref-object>"), reply("<bbox>")], "image": "0.png"}
            | {"objects": {"ref": ["a cat"], "bbox": [[1, 2, 3, 4.5]]}},
            "[0.png]Find a cat",
            "[1, 2, 3, 4.5]",
        ),
        ({"question": "Use <bbox></bbox>", "answer": "x", "objects": ["mine"]}, "Use <bbox></bbox>", "x"),
        ({"question": "a + b?", "a": 3, "b": 4, "answer": 7}, "a + b?", "7"),
        ({"question": "?", "answer": "x", "image": "0.png", "mask": "1.png", "image_id": 7}, "[0.png]?", "x"),
    ],
)
def test_what_lies_outside_the_prompt_is_put_into_it(record, asks, accepts):
    [row] = rows_of("a.jsonl", record)
    assert (shown(row), row.answers) == (asks, (accepts,))


@pytest.mark.parametrize(
    ("name", "options", "keys"),
    [
        ("a.csv", {"A": "red", "B": "blue"}, "AB"),
        ("a.csv", {"Option 2": "blue", "Option 1": "red"}, ["(a)", "B. blue"]),
        ("a.csv", {"choices": ["red", "blue"]}, ["red", "Blue"]),
        ("a.jsonl", {"choices": ["red", "blue"]}, [0, 1]),
        ("a.csv", {"opa": "red", "opb": "blue", "opc": ""}, "AB"),
        ("a.jsonl", {"options": ["A. red", "B. blue"]}, [1, 2]),
        ("a.jsonl", {"options": {"B": "blue", "A": "red"}}, ["A", "blue"]),
        ("a.parquet", {"choices": {"label": ["A", "B"], "text": ["red", "blue"]}}, "AB"),
    ],
)
def test_options_are_shown_and_right_by_letter_or_by_text(name, options, keys):
    rows = rows_of(name, *({"question": "Which?", **options, "answer": key} for key in keys))
    assert [row.text for row in rows] == ["Which?\nA. red\nB. blue"] * 2
    replies = [f"<answer>{said}</answer>" for said in ("A", "red", "B.", "Blue")]
    rights = [[train.reward(each, row, 0)["reward"] for each in replies] for row in rows]
    assert rights == [[1, 1, 0, 0], [0, 0, 1, 1]]


def test_options_that_the_prompt_has_stand_once_and_numbers_follow_the_whole_file():
    for prompt in ("Is it red or blue?", "Which? (A) red (B) blue"):
        [row] = rows_of("a.jsonl", {"question": prompt, "choices": ["red", "blue"], "answer": "red"})
        assert (row.text, row.choices) == (prompt, ("red", "blue"))
    counted = [{"question": "?", "choices": ["1", "5"], "answer": 1}, {"question": "?", "choices": [4, 2], "answer": 0}]
    assert [row.answers[:2] for row in rows_of("a.jsonl", *counted)] == [("B", "5"), ("A", "4")]


def test_a_blank_option_keeps_its_letter_and_a_list_of_numbers_is_options():
    for options in ({"A": "", "B": 3, "C": "", "D": 4}, {"choices": "[null, 3, null, 4]"}):
        [row] = rows_of("a.csv", {"question": "?", **options, "answer": "D"})
        assert (row.text, row.answers[:2]) == ("?\nB. 3\nD. 4", ("D", "4"))


def test_only_a_reply_that_ends_in_the_right_answer_is_taught():
    replies = [{"answer": "red", "response": f"<think>Hm.</think><answer>{said}</answer>"} for said in ("Red", "blue")]
    rows = rows_of(
        "a.jsonl", *({"question": "?"} | each for each in [*replies, {"response": "<think>Hm.</think> Red"}])
    )
    assert [row.reply for row in rows] == [replies[0]["response"], "", replies[0]["response"]]


def test_an_image_folders_csv_stays_text_and_bare_base64_is_an_image():
    Path("pictures/train").mkdir(parents=True)
    noise(8, 8).save("pictures/train/a.png")
    encoded = base64.b64encode(Path("0.png").read_bytes()).decode()
    Path("pictures/train/metadata.csv").write_text(f"file_name,question,answer\na.png,?,007\n{encoded},?,None\n")
    rows, digests = read_data(Path("pictures"))
    assert [row.answer for row in rows] == ["007", "None"] and len(set(digests.values())) == 1


ROW = {"question": "?", "answer": "x"}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([ROW | {"image_id": 0}], '"image_id" seems to hold an image'),
        ([ROW | {"image": "0.png", "reference_image": "1.png"}], '"reference_image" seems to hold a further image'),
        ([ROW | {"image": "0.png", "video": "a.mp4"}], '"video" holds a video'),
        ([ROW | {"image": "0.png"}, ROW | {"image": ""}], "a.jsonl:2: its image is blank"),
        ([ROW | {"question": "In <image 1>?"}], "numbered <image>"),
        ([ROW | {"media": [{"path": "0.png"}]}], '"media" seems to hold an image'),
        ([ROW | {"image": "0.png", "question": "<img>1.png</img>"}], "name other images"),
        ([ROW | {"answer": "B", "alternatives": ["x", "y"]}], '"alternatives" may hold its options'),
        ([ROW | {"answer": [1, 2, 30, 40]}], "may be one box"),
        ([ROW | {"answer": "<bbox>"}], 'no "objects"'),
        ([ROW | {"answer": "<bbox><bbox>", "objects": {"bbox": [[1]]}}], "too few values"),
        ([ROW | {"choices": ["a", "b"], "answer": 1}], '"choices" from 0 or 1'),
        ([ROW | {"choices": ["red", "blue"]}], 'none of the options in "choices"'),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(records, message):
    with pytest.raises(ValueError, match=message):
        rows_of("a.jsonl", *records)


def test_earlier_turns_are_the_prompts_history(tiny):
    chat = [user("<image>How many?"), reply("one"), user("And in <image>")]
    swift = {"history": [["<image>How many?", "one"]], "query": "And in <image>", "response": "two"}
    processor = Processor(tiny("qwen"), 16384)
    chat_in_parts = [user([{"type": "image"}, {"type": "text", "text": "How many?"}]), reply("one")]
    chat_in_parts += [user([{"type": "text", "text": "And in "}, {"type": "image"}, {"type": "text", "text": "\nGo."}])]
    text = processor.stock.apply_chat_template(chat_in_parts, add_generation_prompt=True)
    expected = processor.stock(text=[text], images=[[noise(8, 8, 0), noise(8, 8, 1)]])["input_ids"][0]
    for record in ({"messages": [*chat, reply("two")]}, swift):
        [row] = rows_of("a.jsonl", record | {"images": ["0.png", "1.png"]})
        assert row.answer == "two" and processor.prompt(row.content("Go.")).ids.tolist() == list(expected)


def test_a_saved_data_set_and_an_image_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features(
        image=datasets.Image(), problem=datasets.Value("string"), answer=datasets.ClassLabel(names=["red", "blue"])
    )
    splits = {}
    for number, split in enumerate(("train", "test")):
        record = {"image": noise(8, 8, number), "problem": "Which?", "answer": number}
        splits[split] = datasets.Dataset.from_list([record], features)
        (part := tmp_path / "pictures" / split).mkdir(parents=True)
        noise(8, 8, number).save(part / "a.png")
        write_lines(
            part / "metadata.jsonl", [{"file_name": "a.png", "problem": "Which?", "answer": ["red", "blue"][number]}]
        )
    datasets.DatasetDict(splits).save_to_disk("saved")

    def read(name, **options):
        [row], digests = read_data(Path(name), Reading(**options))
        return digests[row.images[0]], row.answer

    for name in ("saved", "pictures"):
        assert read(name) == (digest_image(Path("0.png")), "red")
        assert read(f"{name}:test") == read(name, splits=("val", "test")) == (digest_image(Path("1.png")), "blue")
        with pytest.raises(ValueError, match="has the splits train, test"):
            read(f"{name}:dev")


def test_deep_grey_and_large_metadata_give_the_plain_picture():
    grey = np.array([[0, 51, 255]], dtype=np.uint8)
    Image.fromarray(grey.astype(np.float32) / 255).save("float.tif")
    Image.fromarray(grey.astype(np.int32)).save("int.tif")
    Image.fromarray(grey.astype(np.int32) * 257).save("wide.tif")
    Image.fromarray(grey).save("profile.png", icc_profile=bytes(3_000_000))
    for name in ("float.tif", "int.tif", "wide.tif", "profile.png"):
        assert np.array(load_image(Path(name)))[0, :, 0].tolist() == [0, 51, 255], name


SAME = r"""1,250|1250; 3.0|3; B.|B; (b)|B; \boxed{46}|46; 3\sqrt{7}|3 \sqrt { 7 }; 0.5|a half; 0.5|\frac { 1 } { 2 };
$-\dfrac{3}{4}$|-0.75; 6%|6; 50%|0.5; two thirds|2/3; Three|3; x^2+1|x^{2} + 1; [1,2]|[1, 2]; 30^\circ|30;
**Yes.**|yes; \boxed{\text{(B)}}|B; \frac{1.5}{2}|0.75; (1,2)|(1.0, 2.0)"""
OTHER = r"""1,520|1250; A or B|B; 3 or 4|3; 0.33|1/3; 7|007; -3|3; \frac{8}{5}|\frac{5}{8}; 1 2|12; not 3|3; 2\pi|2;
1.2 million|1.2; 50%|0.5%; no table|not able; \frac{1+2}{3}|1+2/3; 3 m|3 cm; [1, 23]|[12, 3]; $5|€5;
\frac{1}{2}3|1/23"""


@pytest.mark.parametrize(("pairs", "is_right"), [(SAME, 1), (OTHER, 0)], ids=["same", "other"])
def test_one_rule_matches_by_value_in_training_validation_and_evaluation(pairs, is_right):
    for pair in pairs.split(";"):
        for said, key in (pair.strip().split("|"), pair.strip().split("|")[::-1]):
            [item] = benchmarks.load("questions", write_lines(Path("a.jsonl"), [{"prompt": "?", "answer": key}]))
            for text in (said, f"<think>Hm.</think><answer>{said}</answer>"):
                assert train.reward(in_tags(text), item.question, 0)["accuracy"] == is_right, pair
                assert scoring.judge(item, text)[1] == is_right, pair


def test_the_papers_tasks_keep_the_exact_match():
    question = tasks.make_question(tasks.Triplet("", b"", "a", b"", "b"), "vg-tcr", swap=True)
    assert [train.reward(f"<answer>{said}</answer>", question, 0)["reward"] for said in ("b", "B.")] == [1, 0]
