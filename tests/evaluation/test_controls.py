"""evaluate.py's --blind and --likelihood, and SugarCrepe."""

import csv
import json
import shutil

import pytest
from pytest import approx

import evaluate
import tasks
from cr3.evaluation import benchmarks, controls, scoring
from cr3.model.prompts import Processor
from helpers import run_ranks, write_lines
from oracle import noise, stock_logp, stock_model


@pytest.fixture
def sugar(tmp_path):
    """Six rows in two categories, on three photos. The last photo is also there under a second name."""
    (tmp_path / "sugar/sugarcrepe").mkdir(parents=True)
    (tmp_path / "sugar/images").mkdir()
    for n in range(3):
        noise(60, 60, n).save(tmp_path / f"sugar/images/{n}.png")
    shutil.copy(tmp_path / "sugar/images/2.png", tmp_path / "sugar/images/3.png")
    for category, count in (("swap_att", 4), ("add_obj", 2)):
        rows = {n: {"filename": f"{n}.png", "caption": f"true {n}", "negative_caption": "not"} for n in range(count)}
        (tmp_path / f"sugar/sugarcrepe/{category}.json").write_text(json.dumps(rows))
    return tmp_path / "sugar"


def predictions(file):
    with open(file, newline="") as stream:
        return list(csv.DictReader(stream, delimiter="\t"))


def results(folder, name):
    return json.loads((folder / "results.json").read_text())[name]


def test_a_sugarcrepe_row_counts_only_if_both_orders_are_right(sugar):
    items = benchmarks.load("sugarcrepe", sugar)
    assert all(f"{item.question.answer}. true" in item.question.text for item in items)
    always_a = scoring.score("sugarcrepe", items, ["A"] * 12)
    assert (always_a["score"], always_a["accuracy"]) == (0, 50)
    replies = ["?" if item.question.id == "swap_att-1-0" else item.question.answer for item in items]
    scores = scoring.score("sugarcrepe", items, replies)
    assert [scores[key] for key in ("score", "swap_att", "add_obj", "accuracy")] == approx(
        [500 / 6, 75, 100, 1100 / 12]
    )
    limited = [item.unit for item in benchmarks.load("sugarcrepe", sugar, limit=5)]
    assert limited[::2] == ["add_obj-0", "swap_att-0", "swap_att-1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"7": {"filename": "0.png", "caption": "a"}}', "add_obj.json: row 7: no text for negative_caption"),
        ('{"7": {"filename": "9.png", "caption": "a", "negative_caption": "b"}}', r"9\.png for .*row 7"),
        ("[1]", "add_obj.json should hold a JSON object"),
        ("{", "add_obj.json:1: not valid JSON"),
    ],
)
def test_a_bad_sugarcrepe_file_is_named(sugar, content, message):
    (sugar / "sugarcrepe/add_obj.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        benchmarks.load("sugarcrepe", sugar)


def test_the_real_sugarcrepe_rows_load(real_data):
    items = benchmarks.load("sugarcrepe", real_data / "coco")
    assert len(items) == 2 * 1078 and len({metric for item in items for metric in item.groups}) == 2 + 7


@pytest.mark.parametrize("name", ["sugarcrepe", "triplets"])
def test_a_blind_question_has_none_of_its_examples_images_and_all_of_its_text(sugar, scene_file, name):
    items = benchmarks.load(name, sugar if name == "sugarcrepe" else scene_file)
    blind = controls.blinded(name, items)
    assert blind == controls.blinded(name, items)
    for unit in {item.unit for item in items}:
        own, shown = (
            [image.read_bytes() for item in side if item.unit == unit for image in item.question.images]
            for side in (items, blind)
        )
        assert not set(own) & set(shown)
        assert list(map(own.index, own)) == list(map(shown.index, shown))  # the same image where there was the same
    assert [(i.question.text, i.question.answer) for i in blind] == [
        (i.question.text, i.question.answer) for i in items
    ]
    with pytest.raises(ValueError, match="finds no example .* with other images"):
        controls.blinded(name, items[:2])


def test_a_favourite_answer_does_not_move_the_ranking(scene_file):
    items = controls.with_options("triplets", benchmarks.load("triplets", scene_file, limit=8))
    knows = [1, 1, 3, -1, 1, -2, 0, 0]  # the right option's lead: text, text, image, image, and again
    for favour in (0, 10):
        log_probs = []
        for item, lead in zip(items, knows, strict=True):
            first, second = item.question.choices
            log_probs.append({first: favour, second: -lead if item.question.answer == first else lead})
        assert controls.ranking("triplets", items, log_probs) == {"ranked": 62.5, "ranked_text": 50, "ranked_image": 75}


@pytest.mark.parametrize("think", [False, True])
def test_likelihoods_are_the_stock_forwards_on_the_blind_images(tiny, sugar, tmp_path, think):
    flags = ["--model", tiny("qwen"), f"--benchmark=sugarcrepe={sugar}", f"--out={tmp_path}/out", *["--think"] * think]
    evaluate.main([*flags, "--likelihood", "--blind"])
    model, processor = stock_model(tiny("qwen")), Processor(tiny("qwen")).stock
    items = controls.blinded("sugarcrepe", benchmarks.load("sugarcrepe", sugar))
    leads = []
    for item, row in zip(items, predictions(tmp_path / "out/sugarcrepe.tsv"), strict=True):
        expected = {}
        for option in "AB":
            text = f"<think>Let me look.</think><answer>{option}</answer>" if think else option
            tokens = processor.tokenizer.encode(text, add_special_tokens=False)
            expected[option] = (
                stock_logp(model, processor, item.question.content(None if think else ""), tokens).sum().item()
            )
        assert json.loads(row["log_probs"]) == approx(expected, abs=1e-3)
        assert row["prediction"] == max(expected, key=expected.get)
        leads.append(expected["A"] - expected["B"])
    scores = results(tmp_path / "out", "sugarcrepe")
    assert scores["ranked"] == approx(100 * sum(a > b for a, b in zip(leads[::2], leads[1::2], strict=True)) / 6)
    assert scores["blind"] == scores["likelihood"] == 1 and scores["unreadable"] == 0
    evaluate.main([f"--score=sugarcrepe={tmp_path}/out/sugarcrepe.tsv", f"--out={tmp_path}/out"])
    assert results(tmp_path / "out", "sugarcrepe") == scores

    with pytest.raises(SystemExit, match="holds replies made with another blind"):
        evaluate.main([*flags, "--likelihood"])
    evaluate.main([f"--score=sugarcrepe={tmp_path}/out/sugarcrepe.tsv", f"--out={tmp_path}/again"])
    assert results(tmp_path / "again", "sugarcrepe")["accuracy"] == scores["accuracy"]


def test_two_ranks_weigh_options_as_one_does(tiny, scene_file, tmp_path):
    flags = ["--model", tiny("smolvlm"), f"--benchmark=triplets={scene_file}", "--limit=12", "--batch-size=4"]
    run_ranks(2, evaluate.main, [*flags, "--likelihood", "--blind", f"--out={tmp_path}/two"])
    evaluate.main([*flags, "--likelihood", "--blind", f"--out={tmp_path}/one"])
    assert results(tmp_path / "two", "triplets") == results(tmp_path / "one", "triplets")


def test_an_option_that_starts_another_is_weighed_with_its_end(tiny, tmp_path):
    file = write_lines(tmp_path / "q.jsonl", [{"prompt": "How many?", "answer": answer} for answer in ("1", "10")])
    evaluate.main(["--model", tiny("qwen"), f"--benchmark=questions={file}", "--likelihood", f"--out={tmp_path}/out"])
    model, processor = stock_model(tiny("qwen")), Processor(tiny("qwen")).stock
    ended = [*processor.tokenizer.encode("1", add_special_tokens=False), processor.tokenizer.eos_token_id]
    expected = stock_logp(model, processor, ["How many?"], ended).sum().item()
    assert json.loads(predictions(tmp_path / "out/questions.tsv")[0]["log_probs"])["1"] == approx(expected, abs=1e-3)


def test_what_the_controls_cannot_do_is_refused():
    counting = [scoring.Item(tasks.Question("1", "t", ("How many?",), "3", source="f:1"), "1", {"accuracy": ""}, {})]
    with pytest.raises(ValueError, match="f:1: --likelihood chooses among .* has none"):
        controls.with_options("tallyqa", counting)
    with pytest.raises(ValueError, match="tallyqa has none"):
        controls.blinded("tallyqa", counting)
    with pytest.raises(SystemExit):
        evaluate.main(["--score=mme=x", "--blind"])
    args = evaluate.flags.parse(["--model=a/b", "--benchmark=mme=x", "--blind"])
    evaluate.flags.fill_defaults(args, trained_to_think=True, trained_instruction=None, trained_limit=None)
    assert args.out.name == "a-b-think-blind"
