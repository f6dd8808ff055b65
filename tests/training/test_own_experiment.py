"""A researcher's own reward, validation file and instruction, and the page that walks through them."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from pytest import approx

import evaluate
import report
import tasks
import train
from cr3.data import images
from cr3.data.dataset import read_data
from cr3.errors import UserError
from cr3.evaluation import benchmarks, scoring
from cr3.evaluation.saved import read_predictions, write_predictions
from cr3.fast import check
from cr3.model.prompts import Processor
from cr3.own_reward import OwnReward
from cr3.training import metrics
from cr3.training.batches import Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from helpers import (
    ROOT,
    SMOLVLM,
    exit_codes,
    flags,
    history,
    lines,
    run_ranks,
    start_ranks,
    write_lines,
)
from oracle import DEVICE, noise, stock_logp, stock_model
from random_models import FAMILIES

REWARD = """
def reward(completion, row):
    odd = sum(completion.encode()) % 2
    terms = {"reward": odd * row["worth"], "accuracy": row.pop("worth") == 2, "length": -1, "step": -2, "val": -3}
    return terms | ({"only_odd": 7} if odd else {})
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With train.jsonl, val.jsonl and mine.py."""
    monkeypatch.chdir(tmp_path)
    rows = []
    for n in range(10):
        noise(30, 30, n).save(f"{n}.png")
        rows.append(
            {"images": [f"{n}.png"], "prompt": "How many?", "answer": n, "task": "ab"[n % 2], "worth": 1 + n % 2}
        )
    write_lines(tmp_path / "train.jsonl", rows[:6])
    write_lines(tmp_path / "val.jsonl", rows[6:])
    (tmp_path / "mine.py").write_text(REWARD)
    return tmp_path


def own_flags(tiny, out, more=""):
    return flags(tiny("qwen"), "train.jsonl", out, f"--val-data val.jsonl --reward mine.py:reward --steps 2 {more}")


def score(spec, completion, question):
    [[terms]] = OwnReward(spec, takes_batches=False)([[completion]], [question])
    return terms


def test_a_reward_of_ones_own_on_one_rank_and_on_two(tiny, folder):
    train.main(own_flags(tiny, "one", "--beta 0.1 --lr 1e-6"))
    run_ranks(2, train.main, own_flags(tiny, folder / "two", "--beta 0.1 --lr 1e-6"))
    for group in lines("one/samples.jsonl"):
        worth = {"a": 1, "b": 2}[group["task"]]
        assert group["rewards"] == [sum(text.encode()) % 2 * worth for text in group["completions"]]
    for name in ("one", "two"):
        _, step, _, last = history(folder / name)
        assert step["step"] == 1 and step["length"] > 0 and step["grad_norm"] > 0 and "val" not in step
        assert step.items() >= {"only_odd": 7, "reward/length": -1, "reward/step": -2, "accuracy": 0.5}.items()
        assert last["val"] == {"a": 0, "b": 1} and last["mix"] == approx({"a": 11 / 12, "b": 1 / 12})
        assert last["val_count"] == {"a": 2, "b": 2} and last["val_terms"]["length"] == -1
    one, two = (history(folder / name)[2] for name in ("one", "two"))
    assert one["reward"] == two["reward"] and one["kl"] == approx(two["kl"], abs=1e-6)

    ours = {key for line in lines("one/metrics.jsonl") for key in line if not key.startswith("reward")}
    assert {key for key in ours - {"accuracy", "only_odd"} if not key.endswith("_s")} <= set(metrics.TAKEN)


def test_a_reward_that_fails_on_one_rank_stops_both(tiny, folder):
    failing = "import os\ndef reward(completion, row):\n    return {'reward': 1 / (1 - int(os.environ['RANK']))}"
    (folder / "mine.py").write_text(failing)
    assert exit_codes(start_ranks(2, train.main, own_flags(tiny, "run"), log=folder / "log")) == [1, 1]
    assert re.search(r"train.jsonl:\d: mine.py:reward raised ZeroDivisionError", (folder / "log-1").read_text())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("row['nothing']", r"raised KeyError: 'nothing' \(line 2: return row"),
        ("{'reward': float('nan')}", 'nan as "reward"'),
        ("{'reward': 1, 'mine': float('inf')}", 'inf as "mine"'),
        ("{'reward': 1, 'why': '3'}", "'3' as \"why\""),
        ("{'reward': 1, 'accuracy': 100}", "from 0 to 1"),
        ("{'accuracy': 1}", 'a dict with a "reward"'),
        ("1.0", 'a dict with a "reward"'),
    ],
)
def test_a_faulty_reward_names_the_function_and_the_row(folder, body, message):
    (folder / "mine.py").write_text(f"def f(completion, row):\n    return {body}")
    with pytest.raises(UserError, match=f"val.jsonl:2: mine.py:f .*{message}"):
        score("mine.py:f", "text", read_data(Path("val.jsonl"))[0][1])


@pytest.mark.parametrize(
    ("spec", "source", "message"),
    [
        ("mine.py", "", "give FILE:FUNCTION"),
        ("gone.py:f", "", "no file gone.py"),
        ("mine.py:f", "def g(completion, row): ...", "no function f; it has g"),
        ("mine.py:f", "def f(completions): ...", r"called as f\(completion, row\)"),
        ("mine.py:f", "import not_installed", "ModuleNotFoundError.*line 1"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_at_the_start(folder, spec, source, message):
    (folder / "mine.py").write_text(source)
    with pytest.raises(SystemExit, match=message):
        train.main(["--model", "never loaded", "--reward", spec])


def test_a_reward_sees_a_triplets_question_and_needs_no_answer(folder, scene_file):
    (folder / "mine.py").write_text(
        "def f(text, row): return {'reward': row.get('answer') == text and 'caption' in row}"
    )
    for question in tasks.all_questions(read_data(scene_file)[0][:4]):
        assert score("mine.py:f", question.answer, question) == {"reward": 1, "accuracy": 0}
        assert score("mine.py:f", f"<answer>{question.answer}</answer>", question)["accuracy"] == 1
    [question], _ = read_data(write_lines(folder / "open.jsonl", [{"prompt": "?"}]), has_reward=True)
    with pytest.raises(UserError, match='no "accuracy"'):
        score("mine.py:f", "", question)


def test_any_of_a_rows_answers_is_right_in_training_and_in_evaluation(folder):
    rows = [
        {"id": 1, "prompt": "?", "answer": [3, "Three"], "task": task} for task in ("sums", "sums", "sums", "score")
    ]
    items = benchmarks.load("questions", write_lines(folder / "q.jsonl", rows))
    replies = [f"<think></think><answer>{answer}</answer>" for answer in ("3", "three", "3 or 4", "13")]
    assert [train.reward(reply, items[0].question, 1.0)["reward"] for reply in replies] == [2, 2, 1, 1]
    write_predictions(folder / "q.tsv", items, replies)
    scores = scoring.score("questions", *read_predictions("questions", folder / "q.tsv"))
    assert (scores["score"], scores["sums"], scores["task score"]) == approx((50, 200 / 3, 0))


def test_triplets_are_scored_in_each_task(scene_file):
    items = benchmarks.load("questions", scene_file)
    replies = [item.question.answer + "." if item.question.task == "citm" else "" for item in items]
    scores = scoring.score("questions", items, replies)
    assert [scores[name] for name in ("score", *tasks.TASKS, "questions")] == approx([100 / 3, 0, 0, 100, 72])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_system_text_and_placed_images_give_the_stock_prompt(tiny, folder, family):
    row = {"images": ["0.png", "1.png"], "prompt": "Is <image> in <image>", "answer": "no", "system": "Be brief."}
    [question], _ = read_data(write_lines(folder / "q.jsonl", [row]))
    processor = Processor(tiny(family), 16384)
    texts = [{"type": "text", "text": text} for text in ("Is ", " in ", "\nBox it.")]
    content = [texts[0], {"type": "image"}, texts[1], {"type": "image"}, texts[2]]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    text = processor.stock.apply_chat_template(chat, add_generation_prompt=True)
    expected = processor.stock(text=[text], images=[[noise(30, 30, 0), noise(30, 30, 1)]])["input_ids"][0]
    assert processor.prompt(question.content("Box it.")).ids.tolist() == list(expected)


def test_evaluation_asks_as_training_asked(tiny, folder, scene_file, monkeypatch):
    asked, prompt = [], Processor.prompt
    monkeypatch.setattr(Processor, "prompt", lambda self, parts: asked.append(parts) or prompt(self, parts))

    def texts_of(main, argv):
        asked.clear()
        main(argv)
        return {tuple(part for part in parts if isinstance(part, str)) for parts in asked} - {
            (),
            ("",),
            *((question,) for question in check.QUESTIONS),
        }

    write_lines(folder / "q.jsonl", [{"image": "0.png", "problem": "In <image>?", "answer": 1, "system": "Be brief."}])
    argv = flags(tiny("qwen"), "q.jsonl", "run", "--steps 1 --instruction Guess.")
    assert texts_of(train.main, argv) == {("Be brief.", "In ", "?\nGuess.")}
    argv = "--model run/model --think --max-new-tokens 2 --benchmark questions=q.jsonl --out scores".split()
    assert texts_of(evaluate.main, argv) == {("Be brief.", "In ", "?\nGuess.")}
    write_lines(folder / "q.jsonl", [lines("q.jsonl")[0] | {"system": "Be bold."}])
    assert texts_of(evaluate.main, argv) == {("Be bold.", "In ", "?\nGuess.")}  # and not the saved reply
    with pytest.raises(SystemExit, match="another instruction"):
        evaluate.main([*argv, "--instruction", ""])
    continued = texts_of(train.main, flags("run/model", scene_file, "next", "--steps 1"))
    assert len(continued) > 3 and all(texts[-1].endswith(".\nGuess.") for texts in continued)


def test_val_data_is_left_out_of_training_and_a_resume_decodes_only_what_changed(tiny, folder, capsys, monkeypatch):
    shutil.copy("1.png", "copy.png")
    again = lines("train.jsonl")[1] | {"images": ["copy.png"], "id": "other"}
    write_lines(
        folder / "val.jsonl", [*lines("val.jsonl"), again, again | {"prompt": "Which?"}, again | {"prompt": "?"}]
    )
    argv = own_flags(tiny, "run", "--steps 1 --resume")
    train.main(argv)
    out = capsys.readouterr().out
    assert "5 rows to train on, 7 held out" in out and "1 rows are left out of training" in out

    decoded, load_image = [], images.load_image
    monkeypatch.setattr(images, "load_image", lambda file: decoded.append(file.name) or load_image(file))
    noise(30, 30, 2).save("2.png", compress_level=0)  # other bytes, and the same pixels
    train.main(argv)
    assert decoded == ["2.png"]
    for name, message in (("3.png", "the data in train.jsonl differs"), ("7.png", "--val-data differs")):
        noise(30, 30, 99).save(name)
        with pytest.raises(SystemExit, match=message):
            train.main(argv)
    with pytest.raises(SystemExit, match="validated on val.jsonl"):
        train.main([word for word in argv if word not in ("--val-data", "val.jsonl")])


def test_kl_is_the_mean_estimate_over_the_tokens(tiny):
    settings, parts = Settings(tiny("qwen"), beta=0.1), [noise(60, 60), "What?"]
    learner = Learner(settings, Processor(settings.model), DEVICE)
    processor, completions = learner.policy.processor, [[40, 41, 42, 2], [50]]
    batch = [Sample(processor.prompt(parts), tokens, 1 / len(tokens), advantage=1.0) for tokens in completions]
    assert train.grpo_update(learner, settings, batch, lr=0.01)["kl"] == approx(0, abs=1e-6)
    trained, start = stock_model(settings.model), stock_model(settings.model)
    trained.load_state_dict(learner.policy.model.state_dict())
    total = 0
    for tokens in completions:
        log_r = stock_logp(start, processor.stock, parts, tokens) - stock_logp(trained, processor.stock, parts, tokens)
        total += (log_r.exp() - log_r - 1).sum().item()
    assert total > 1 and train.grpo_update(learner, settings, batch, lr=0.0)["kl"] == approx(total / 5, rel=1e-3)
    assert "kl" not in train.grpo_update(learner, Settings(""), batch, lr=0.0)


def test_the_page_runs_from_data_to_a_comparison(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("COCO/images").mkdir(parents=True)
    boxes = {"cat": [0.1, 0.2, 0.5, 1], "dog": [0, 0, 1, 1], "fork": [0, 0, 0.05, 0.1]}
    things = [{"name": name, "box": box} for name, box in boxes.items()]
    photos = [{"file": f"{n:03}.png", "captions": ["A cat and a dog.", "Pets."], "objects": things} for n in range(250)]
    write_lines(Path("COCO/photos.jsonl"), photos)
    for n in range(250):
        noise(30, 30, n).save(f"COCO/images/{n:03}.png")

    def make(argv):
        monkeypatch.setattr("sys.argv", ["make.py", *argv])
        runpy.run_path("data/tags/make.py")

    page = (ROOT / "docs/experiment.md").read_text().replace(SMOLVLM, tiny("qwen"))
    scripts = {
        "train.py": lambda argv: train.main([*argv, "--max-new-tokens=3", "--steps=2", "--batch-size=2"]),
        "evaluate.py": lambda argv: evaluate.main([*argv, "--max-new-tokens=3"]),
        "tools/report.py": report.main,
        "data/tags/make.py": make,
    }
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        if language == "python":
            file = Path(block.splitlines()[0].removeprefix("# "))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block)
        elif language == "sh":
            for _, script, *argv in map(shlex.split, block.replace("\\\n", "").splitlines()):
                scripts[script](argv)

    assert history(Path("runs/tags"))[-1].items() >= {"val_count": {"default": 64}, "val_format": 0}.items()
    assert "less before, paired" in Path("runs/tags.html").read_text("utf-8")
    for name in ("before", "after", "blind"):
        scores = json.loads(Path(f"runs/eval/{name}/results.json").read_text())["questions"]
        assert scores.items() >= {"questions": 150, "think": 1, "instruction": "", "format": 0}.items()
    parts = [lines(file) for file in Path("data/tags").glob("*.jsonl")]
    assert sum(map(len, parts)) == len({row["image"] for part in parts for row in part}) == 250

    question = read_data(Path("data/tags/val.jsonl"), is_sft=True)[0][2]  # a random model writes no tags, so try some
    assert question.reply == "<think>Pets.</think><answer>dog, cat</answer>"
    answers = ["cat, dog", "dog, bus", "dog", "dog, dog, dog"]
    terms = [score("data/tags/reward.py:f1", tasks.tagged_reply(answer), question) for answer in answers]
    assert [each["accuracy"] for each in terms] == approx([1, 0.5, 2 / 3, 0.4])
