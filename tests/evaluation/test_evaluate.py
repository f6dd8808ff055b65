"""evaluate.py, ask.py and the tools, with tiny models."""

import argparse
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from pytest import approx

import ask
import evaluate
import experiments
import grid
import report
import tasks
from cr3 import greedy
from cr3.data.dataset import read_data
from cr3.evaluation import benchmarks
from cr3.evaluation.saved import Reply, read_predictions, saved_replies, write_predictions
from cr3.model.prompts import Processor
from helpers import QUICK, flags, lines, run_ranks, train_with_random_reward, write_lines
from oracle import stock_generate, stock_model


def arguments(model, data, out):
    return [
        "--model",
        model,
        f"--benchmark=triplets={data}",
        "--out",
        str(out),
        *"--limit 12 --batch-size 5 --max-new-tokens 4 --max-pixels 16384".split(),
    ]


@pytest.mark.parametrize("think", [False, True])
def test_replies_are_generates_on_one_rank_or_two_and_can_be_scored_again(tiny, scene_file, tmp_path, think):
    for count in (1, 2):
        run_ranks(
            count, evaluate.main, arguments(tiny("qwen"), scene_file, tmp_path / str(count)) + ["--think"] * think
        )
    evaluate.main([f"--score=triplets={tmp_path}/1/triplets.tsv", f"--out={tmp_path}/again"])
    one, two, again = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("1", "2", "again"))
    asked = {"limit": 12, "think": think, "max_pixels": 16384, "max_new_tokens": 4, "bf16": 0, "cut_off": 100}
    assert one == two == {"triplets": again["triplets"] | asked}
    model, processor = stock_model(tiny("qwen")), Processor(tiny("qwen"), 16384).stock
    expected = [
        stock_generate(model, processor, i.question.content(None if think else ""), 4)
        for i in benchmarks.load("triplets", scene_file, 12)
    ]
    for name in "12":
        replies = read_predictions("triplets", tmp_path / name / "triplets.tsv")[1]
        assert replies == [processor.tokenizer.decode([t for t in tokens if t != 2]) for tokens in expected]


def test_an_interrupted_evaluation_resumes_and_other_weights_are_refused(tiny, scene_file, tmp_path, monkeypatch):
    asked, original = [], greedy.rollout

    def interrupted(policy, prompts, limit):
        asked.extend([len(prompts)] if prompts else [])
        if len(asked) == 2 and prompts:
            raise KeyboardInterrupt
        return original(policy, prompts, limit)

    monkeypatch.setattr(greedy, "rollout", interrupted)
    model = shutil.copytree(tiny("qwen"), tmp_path / "model")
    argv = arguments(str(model), scene_file, tmp_path / "out")
    with pytest.raises(SystemExit, match="same command"):
        evaluate.main(argv)
    with open(tmp_path / "out/replies/rank-0.jsonl", "a") as file:
        file.write('\n{"key": "to')
    evaluate.main(argv)
    evaluate.main(argv)
    assert asked == [5, 5, 5, 2] and len(read_predictions("triplets", tmp_path / "out/triplets.tsv")[1]) == 12
    shutil.copy(f"{tiny('qwen', spread=0.05)}/model.safetensors", model)
    with pytest.raises(SystemExit, match="another model"):
        evaluate.main(argv)


def test_table_3s_average(scene_file, tmp_path):
    items = benchmarks.load("triplets", scene_file, 4)
    write_predictions(tmp_path / "four.tsv", items, ["A", "B", "First", "First"])
    pair = [type(item)(item.question, "1", {"pair": ""}, item.options) for item in items[:2]]
    write_predictions(tmp_path / "pair.tsv", pair, "AB")
    for name, file in (("mmvp", "pair"), ("cola", "four"), ("winoground", "four")):
        evaluate.main([f"--score={name}={tmp_path}/{file}.tsv", f"--out={tmp_path}"])
    assert json.loads((tmp_path / "results.json").read_text())["table3"]["score"] == approx(300 / 7)
    evaluate.main([f"--score=cola={tmp_path}/four.tsv", f"--out={tmp_path}", "--bare-word"])
    assert "table3" not in json.loads((tmp_path / "results.json").read_text())


def test_the_grid_pairs_table_3s_average_and_shows_the_papers(scene_file, tmp_path):
    """Each model is right on the same half of the examples, but for the image questions, which `base` always fails."""
    items = benchmarks.load("triplets", scene_file)
    pairs = [type(item)(item.question, item.unit, {"pair": ""}, item.options) for item in items if "A" in item.options]
    for variant, second in (("cr3", "Second"), ("base", "First")):
        (folder := tmp_path / variant / "eval").mkdir(parents=True)
        write_predictions(folder / "mmvp.tsv", pairs, "ABAA" * 12)
        for name in ("cola", "winoground"):
            replies = ["A", "B", "First", second, "A", "A", "First", "First"] * 12
            write_predictions(folder / f"{name}.tsv", items, replies)
        evaluate.main([*(f"--score={file.stem}={file}" for file in folder.glob("*.tsv")), f"--out={folder}"])
    args = argparse.Namespace(model="Qwen/Qwen2.5-VL-3B-Instruct", out=tmp_path, against="cr3", benchmark={})
    ours, papers, _, gap = experiments.table(args, ["base"]).splitlines()[2].split(" | ")[2:]
    assert (ours, papers) == ("21.4", "26.6")  # 150 / 7
    spread = 1.96 * (2 / 7) * 50 * (2 / 24) ** 0.5  # two benchmarks of 24 coin flips, each in 2 of the 7 figures
    assert [float(x) for x in re.findall(r"-[\d.]+", gap)] == approx(
        [-200 / 7 + d for d in (0, -spread, spread)], abs=1
    )


def test_ask_shows_the_models_reply(tiny, scene_file, capsys):
    row = read_data(scene_file)[0][0]
    ask.main(
        [
            "--model",
            tiny("qwen"),
            "--image",
            str(row.image),
            "--caption",
            row.caption,
            "--caption",
            row.neg_caption,
            "--max-new-tokens",
            "5",
        ]
    )
    processor = Processor(tiny("qwen")).stock
    tokens = stock_generate(
        stock_model(tiny("qwen")), processor, tasks.make_question(row, "vg-tcr", False).content(), 5
    )
    assert processor.tokenizer.decode(tokens).strip() in capsys.readouterr().out


def test_the_report_is_one_file_and_keeps_text_as_text(tiny, scene_file, tmp_path):
    nasty = '<script>alert("x")</script> $a_$ </td>'
    data = write_lines(
        scene_file.with_name("nasty.jsonl"),
        [row | {k: row[k] + nasty for k in ("caption", "neg_caption")} for row in lines(scene_file)],
    )
    train_with_random_reward(flags(tiny("qwen"), data, tmp_path / "one"))
    train_with_random_reward(flags(tiny("qwen"), data, tmp_path / "sft", "--method sft"))
    going = shutil.copytree(tmp_path / "one", tmp_path / "going")
    (going / "metrics.jsonl").write_text('{"step": 0, "va')
    report.main([str(tmp_path / name) for name in ("one", "sft", "going")])
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "one/report.html").read_text())
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) >= 7 and all(source.startswith("data:image/") for source in sources)
    assert "script" not in dict(tags) and nasty in "".join(texts) and "0 of 4 steps" in "".join(texts)


def test_the_whole_grid_runs_and_skips_what_is_finished(tiny, scene_file, tmp_path, monkeypatch, capsys):
    import train

    def forked(command):  # the commands themselves, less the seconds that a new interpreter takes to import torch
        ran.append(command)
        run_ranks(1, (train if command[1].endswith("train.py") else evaluate).main, command[2:])
        return subprocess.CompletedProcess(command, 0)

    ran, image = [], lines(scene_file)[0]["image"]
    write_lines(scene_file.with_name("test.jsonl"), [{"image": image, "caption": "It is.", "label": 1}])
    names = [
        f"--benchmark={name}={scene_file.parent}" for name in ("triplets", "triplets-raw", "triplets-filtered", "vsr")
    ]
    argv = [
        "--model",
        tiny("qwen"),
        "--out",
        str(tmp_path),
        *names,
        "--data",
        str(scene_file),
        *QUICK.split(),
        "--steps",
        "1",
        "--evaluate-flags=--limit 4 --max-new-tokens 3",
    ]
    experiments.main([*argv, "--dry-run"])
    assert capsys.readouterr().out.count(".py --model") == 27 and not list(tmp_path.iterdir())
    monkeypatch.setattr(grid, "subprocess", type("Fake", (), {"run": forked}))
    experiments.main(argv)
    experiments.main(argv)
    table = (tmp_path / "results.md").read_text()
    assert (
        len(ran) == 27
        and table.count("| triplets (") == 14
        and table.count("| vsr |") == 3
        and "| triplets-raw (" in table
    )
    assert (
        json.loads((tmp_path / "beta-0.04/config.json").read_text())["beta"] == 0.04 and "+0.0 (+0.0 to +0.0)" in table
    )
    with pytest.raises(SystemExit, match="differ in their settings"):
        experiments.main([*argv, "--seed", "1"])
    with pytest.raises(SystemExit, match="differ in their triplets"):
        experiments.main([*argv, f"--benchmark=triplets={scene_file}"])


def test_replies_are_asked_for_again_once_the_default_instruction_is_edited(tiny, scene_file, tmp_path, monkeypatch):
    argv = [*arguments(tiny("qwen"), scene_file, tmp_path), "--think", "--limit=4"]
    counts = []
    for instruction in (tasks.THINK, tasks.THINK, "\nCount first."):
        monkeypatch.setattr(tasks, "THINK", instruction)
        evaluate.main(argv)
        counts.append(len(saved_replies(tmp_path)))
    assert counts == [4, 4, 8]


def test_a_reward_without_accuracy_judges_as_no_reward_does(tiny, tmp_path, monkeypatch):
    def says_three(policy, args, batches):
        return [(key, Reply("Answer: three")) for batch in batches for key in batch]

    monkeypatch.setattr(evaluate, "greedy_replies", says_three)
    data = write_lines(tmp_path / "q.jsonl", [{"prompt": "How many?", "answer": answer} for answer in (3, 4)])
    (tmp_path / "mine.py").write_text("def f(completion, row):\n    return {'reward': row['answer']}", encoding="utf-8")
    argv = ["--model", tiny("qwen"), f"--benchmark=questions={data}", f"--out={tmp_path}/out"]
    evaluate.main([*argv, f"--reward={tmp_path}/mine.py:f"])
    entry = json.loads((tmp_path / "out/results.json").read_text(encoding="utf-8"))["questions"]
    assert (entry["score"], entry["reward"]) == (50, 3.5)
