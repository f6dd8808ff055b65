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
from cr3.data.data_sets import TEST, TRAIN, VALIDATION
from cr3.data.dataset import read_data
from cr3.data.images import digest_image, load_image
from cr3.evaluation import benchmarks, scoring
from cr3.model.prompts import Processor
from cr3.reading.values import in_tags
from helpers import write_lines
from oracle import noise

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.fixture
def in_folder(folder, monkeypatch):  # noqa: F811
    monkeypatch.chdir(folder)


def rows_of(name, *records, **flags):
    return read_data(save(Path(name), list(records)), **flags)[0]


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
    for prompt, paid in {"Is it 50% or 0.5?": [1, 0, 0], "Which? (A) 50% (B) 0.5": [1, 1, 0]}.items():
        [row] = rows_of("a.jsonl", {"question": prompt, "choices": ["50%", "0.5"], "answer": "50%"})
        rights = [train.reward(f"<answer>{said}</answer>", row, 0)["reward"] for said in ("50%", "A", "0.5")]
        assert (row.text, row.choices, rights) == (prompt, ("50%", "0.5"), paid)
    counted = [{"question": "?", "choices": ["1", "5"], "answer": 1}, {"question": "?", "choices": [4, 2], "answer": 0}]
    assert [row.answers[:2] for row in rows_of("a.jsonl", *counted)] == [("B",), ("A",)]


def test_a_blank_option_keeps_its_letter_and_a_list_of_numbers_is_options():
    for options in ({"A": "", "B": 3, "C": "", "D": 4}, {"choices": "[null, 3, null, 4]"}):
        [row] = rows_of("a.csv", {"question": "?", **options, "answer": "D"})
        assert (row.text, row.answers[:2]) == ("?\nB. 3\nD. 4", ("D",))


@pytest.mark.parametrize("key", ["A", "(A)", "a", "50%"])
@pytest.mark.parametrize(
    "prompt",
    ["At point O. Which? (A) 50% (B) 0.5", "Q: Which?\nA. 50%\nB. 0.5\nSay A or B. Go.", "哪个？\nA、50%\nB:0.5"],
)
def test_where_the_prompt_lists_the_options_only_the_option_counts(prompt, key):
    [row] = rows_of("a.jsonl", {"question": prompt, "answer": key})
    rights = [train.reward(f"<answer>{said}</answer>", row, 0)["reward"] for said in ("A", "A. 50%", "50%", "0.5", "B")]
    assert (row.text, rights) == (prompt, [1, 1, 1, 0, 0])
    assert rows_of("a.jsonl", {"question": prompt, "answer": 0})[0].answers == ("0",)  # which may be a count


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"choices": {"A": "cat", "C": "dog", "D": "owl"}}, "C"),
        ({"option_a": "cat", "option_c": "dog", "option_d": "owl"}, "C"),
        ({"choices": {"label": ["B", "A"], "text": ["dog", "cat"]}}, "B"),
        ({"choices": "A. dog\nB. cat"}, 0),
    ],
)
def test_options_keep_their_own_letters(options, key):
    other = {"question": "?", "A": "u", "B": "v", "answer": "B"}
    row, joined = rows_of("a.jsonl", {"question": "?", **options, "answer": key}, other)
    assert f"\n{row.answer}. dog" in row.text and joined.text == "?\nA. u\nB. v"


LEGS = {"question": "How many legs?", "choices": ["2", "3", "4", "5"]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("keys", "letters"),
    [
        ([2, 3, 3], None),  # texts, places from 0, or places from 1
        ([2.0, 3.0], None),
        ([2, 4], None),  # texts, or places from 1
        ([0, 5], None),  # a place and a text
        (["A", "3"], None),
        ([2, 3, 5], "ABD"),
        ([2.0, 5.0], "AD"),
        ([0, 2, 3], "ACD"),
        ([1, 2, 4], "ABD"),
        (["C", "5", "2"], "CDA"),
    ],
)
def test_a_numeric_key_is_read_only_if_the_file_settles_it(name, keys, letters):
    records = [LEGS | {"answer": key} for key in keys]
    if letters is None:
        with pytest.raises(ValueError, match=f"(?s){name}.*does not show"):
            rows_of(name, *records)
        assert rows_of(name, *records, has_reward=True)[-1].answer == ""
    else:
        assert "".join(each for row in rows_of(name, *records) for each in row.answers if each in "ABCD") == letters


@pytest.mark.parametrize("choices", [["2 legs", "4 legs", "1 leg"], ["two", "four", "one"], ["2.00", "4.00", "1.00"]])
def test_a_numeric_key_may_be_an_options_value(choices):
    records = [{"question": "?", "choices": choices, "answer": key} for key in (2, 1, 4)]
    with pytest.raises(ValueError, match="does not show"):
        rows_of("a.jsonl", *records[:2])
    assert [row.answers[-1] for row in rows_of("a.jsonl", *records)] == list("ACB")


def test_a_key_is_settled_by_other_rows_or_where_its_readings_agree():
    colour = {"question": "?", "choices": ["red", "blue"], "answer": "blue"}
    assert rows_of("a.jsonl", LEGS | {"answer": 2}, colour)[0].answers == ("2", "A")
    assert rows_of("a.jsonl", {"question": "?", "choices": [1, 2], "answer": 2})[0].answers == ("2", "B")
    swapped = {"question": "Which point?", "choices": ["B", "A", "P"], "answer": "A"}
    with pytest.raises(ValueError, match="does not show"):
        rows_of("a.jsonl", swapped)
    assert [row.answers for row in rows_of("a.jsonl", swapped, swapped | {"answer": "P"})] == [("B",), ("C",)]


@pytest.mark.parametrize(
    ("separator", "keys", "answers"),
    [
        (";", ["2,5", "1,250", "3", "0,5 kg"], [("2.5", "2,5"), ("1.250",), ("3",), ("0.5 kg", "0,5 kg")]),
        (";", ["1,250", "2.5"], [("1,250",), ("2.5",)]),
        (",", ["1,250"], [("1,250",)]),
        (";", ["2,5", "1,2,3"], [("2,5",), ("1,2,3",)]),
        (";", ["€2,5", "x = −2,5", "1,2-diol"], [("€2.5", "€2,5"), ("x = −2.5", "x = −2,5"), ("1,2-diol",)]),
        (",", ["2,5", "1,00,000"], "write 2.5 or 2, 5"),
        (",", ["2,5"], "write 2.5 or 2, 5"),
        (";", ["2,5", "3.5"], "write 2.5 or 2, 5"),
        (";", ["1,250"], "write 1.250 or 1250"),
    ],
)
def test_a_comma_is_a_decimal_mark_only_if_the_file_settles_it(separator, keys, answers):
    Path("a.csv").write_text(
        f"question{separator}answer\n" + "".join(f'?{separator}"{key}"\n' for key in keys), "utf-8"
    )
    if isinstance(answers, str):
        with pytest.raises(ValueError, match=f"a.csv:2: .*{answers}"):
            read_data(Path("a.csv"))
    else:
        assert [row.answers for row in read_data(Path("a.csv"))[0]] == answers


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_hint_is_shown_once_and_nan_is_none(name):
    row = {"question": "Which? Think of ice.", "A": "solid", "B": "gas", "C": "nan", "answer": "A"}
    hints = ["It is hard.", "Hint: look.", "Think of ice.", "nan", "NaN", "", None, float("nan")]
    texts = [each.text for each in rows_of(name, *(row | {"Hint": hint} for hint in hints))]
    shown = ["\nHint: It is hard.", "\nHint: look.", *[""] * 6]
    assert texts == [f"Which? Think of ice.{hint}\nA. solid\nB. gas" for hint in shown]
    assert rows_of(name, {"question": "?", "choices": ["x", "nan", "y"], "answer": "C"})[0].text == "?\nA. x\nC. y"


TAGGED = "<think>Hm.</think><answer>Red</answer>"


@pytest.mark.parametrize(
    ("record", "taught"),
    [
        ({"answer": "red", "response": TAGGED}, TAGGED),
        ({"answer": "red", "solution": "It glows.", "response": TAGGED}, TAGGED),
        ({"response": "<think>Hm.</think> Red"}, TAGGED),
        ({"answer": "red", "solution": "It glows."}, "<think>It glows.</think><answer>red</answer>"),
        ({"answer": "red", "Response": "<think>它在发光</think>"}, "<think>它在发光</think><answer>red</answer>"),
        ({"answer": 6, "prompt": [user("?"), reply("2+2+2=6")]}, "<think>2+2+2=6</think><answer>6</answer>"),
        ({"ground_truth": "red", "solution": ["It", "glows."]}, "<think>It\nglows.</think><answer>red</answer>"),
        ({"answer": "red", "rationale": "It glows."}, "<think>It glows.</think><answer>red</answer>"),
        ({"answer": ["red", "dark red"]}, ""),
        ({"answer": "red", "solution": "Red."}, ""),
        ({"answer": "A", "choices": ["red", "blue"], "output": "red"}, ""),
        ({"solution": "<answer>red</answer>"}, ""),
        ({"answer": "blue", "response": TAGGED}, None),
        ({"answer": "blue", "response": "red"}, None),
    ],
)
def test_sft_teaches_a_written_reply_or_refuses_its_column(record, taught):
    record = {"prompt": "?"} | record
    if taught is None:
        with pytest.raises(ValueError, match='"response" does not end in the answer'):
            rows_of("a.jsonl", record, is_sft=True)
        assert rows_of("a.jsonl", record)[0].answer == "blue"
    else:
        assert rows_of("a.jsonl", record, is_sft=True)[0].reply == taught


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
        ([ROW | {"question": "In <image 1>?"}], "no image of that number"),
        ([ROW | {"media": [{"path": "0.png"}]}], '"media" seems to hold an image'),
        ([ROW | {"image": "0.png", "question": "<img>1.png</img>"}], "name other images"),
        ([ROW | {"answer": "B", "alternatives": ["x", "y"]}], '"alternatives" may hold its options'),
        ([ROW | {"answer": 1, "options_en": ["x", "y"]}], '"options_en" may hold its options'),
        ([ROW | {"answer": "B. cat", "choices": ["cat", "dog"]}], "more than one"),
        ([{"question": "A. dog B. cat", "choices": ["cat", "dog"], "answer": "A"}], "under other letters"),
        ([ROW | {"answer": "nan"}], "reads nan"),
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
        [row], digests = read_data(Path(name), **options)
        return digests[row.images[0]], row.answer

    for name in ("saved", "pictures"):
        assert read(name) == (digest_image(Path("0.png")), "red")
        assert read(f"{name}:test") == read(name, split=TEST) == (digest_image(Path("1.png")), "blue")
        with pytest.raises(ValueError, match="has the splits train, test"):
            read(f"{name}:dev")


def save_split(kind, folder, split):  # noqa: F811
    """A data set of one row, whose answer is its split. The split "" is none."""
    record = {"file_name": "a.png", "question": "?", "answer": split or "none"}
    (folder / split).mkdir(parents=True, exist_ok=True)
    noise(8, 8).save(folder / split / "a.png")
    if kind == "saved":
        part = datasets.Dataset.from_list([record | {"file_name": str(Path("0.png").absolute())}])
        (datasets.DatasetDict({split: part}) if split else part).save_to_disk(folder)
    elif kind == "top.csv":
        save(folder / "metadata.csv", [record | {"file_name": Path(split, "a.png").as_posix()}])
    else:
        save(folder / split / kind, [record])


@pytest.mark.parametrize("kind", ["saved", "metadata.csv", "metadata.jsonl", "top.csv"])
def test_no_split_stands_in_for_another(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for number, has in enumerate(["", "train", "validation", "test"]):
        save_split(kind, folder := tmp_path / str(number), has)  # noqa: F811
        for wanted in (TRAIN, VALIDATION, TEST):
            if has in ("", wanted[0]):
                assert read_data(folder, wanted)[0][0].answer == (has or "none")
                continue
            with pytest.raises(ValueError, match=f'and no "{wanted[0]}".*:{has}'):
                read_data(folder, wanted)
            assert read_data(Path(f"{folder}:{has}"), wanted)[0][0].answer == has


def test_one_table_for_several_splits_gives_only_the_wanted_one():
    for split in ("train", "test"):
        save_split("top.csv", Path("pictures/all"), split)
    rows = [{"image": f"all/{split}/a.png", "question": "?", "answer": split} for split in ("train", "test")]
    save(Path("pictures/metadata.csv"), rows)
    save(Path("pictures/a.jsonl"), [row | {"split": row["answer"]} for row in rows])
    for name in ("pictures", "pictures/a.jsonl"):
        assert [row.answer for row in read_data(Path(name))[0]] == ["train"]
        assert [row.answer for row in read_data(Path(f"{name}:test"))[0]] == ["test"]
        with pytest.raises(ValueError, match='no "validation"'):
            read_data(Path(name), VALIDATION)


def test_a_folder_with_only_a_test_file_is_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("set").mkdir()
    save(Path("set/testmini.jsonl"), [ROW])
    with pytest.raises(ValueError, match="has the splits testmini"):
        read_data(Path("set"))
    assert read_data(Path("set:testmini"))[0][0].answer == "x"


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
