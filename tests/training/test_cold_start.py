"""Written replies, one reward for training and evaluation, thinking templates, and other trainers' folders."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from pytest import approx
from test_own_experiment import folder, own_flags  # noqa: F401

import evaluate
import report
import rewards
import train
from cr3.model import export
from cr3.model.prompts import Processor
from helpers import flags, history, lines, run_ranks, write_lines
from oracle import noise

pytestmark = pytest.mark.usefixtures("folder")
BY_HEART = "--method sft --lr 5e-3 --steps 60 --batch-size 1 --eval-every 99 --max-new-tokens 40 --val-data twin.jsonl"


def with_tokens(model, *tokens, template=""):
    copy = shutil.copytree(model, "model")
    processor = transformers.AutoProcessor.from_pretrained(copy)
    processor.tokenizer.add_tokens(list(tokens))
    processor.chat_template += template
    processor.save_pretrained(copy)
    return copy


def results(out):
    return json.loads(Path(out, "results.json").read_text())["questions"]


@pytest.mark.parametrize("tokens", [(), ("<think>", "</think>")], ids=["ordinary", "reserved"])
def test_a_cold_start_teaches_the_whole_reply_and_grpo_goes_on_from_it(tiny, tokens):
    written = "<think>A red one.</think><answer><|box_start|>8<|box_end|></answer>"
    chat = [{"role": "user", "content": "<image>Where?"}, {"role": "assistant", "content": written}]
    write_lines(Path("one.jsonl"), [{"messages": chat, "images": ["0.png"]}])
    twin = noise(30, 30, 0)
    twin.putpixel((0, 0), (0, 0, 0))  # so that it counts as held out
    twin.save("twin.png")
    write_lines(Path("twin.jsonl"), [{"messages": chat, "images": ["twin.png"]}])
    model = with_tokens(tiny("qwen"), "<|box_start|>", "<|box_end|>", *tokens)
    train.main(flags(model, "one.jsonl", "sft", BY_HEART))
    assert history(Path("sft"))[-1].items() >= {"val": {"default": 1}, "val_format": 1}.items()
    processor = Processor("sft/model")
    assert processor.tokenizer.convert_tokens_to_ids("<|box_start|>") in processor.reply(written)

    train.main(flags("sft/model", "one.jsonl", "grpo", "--steps 1 --max-new-tokens 40 --temperature 0.2 --lr 0"))
    assert set(lines("grpo/samples.jsonl")[0]["completions"]) == {written}
    evaluate.main("--model sft/model --benchmark questions=one.jsonl --out eval".split())
    assert results("eval").items() >= {"score": 100, "think": 1, "cut_off": 0}.items()


def test_a_reserved_tag_is_written_for_the_model_and_a_template_is_asked_to_think(tiny):
    processor = Processor(with_tokens(tiny("qwen"), "<think>", "</think>"))
    for think, thought, ending in ((True, None, "<think>"), (False, None, ""), (True, "as the template", "")):
        processor.start_replies(think, thought)
        assert processor.tokenizer.decode(processor.prompt(["?"]).ids).endswith(f"assistant\n{ending}")
    processor.start_replies(think=True)
    assert rewards.format_reward(processor.decode(processor.tokenizer.encode("Hm.</think><answer>A</answer>"))) == 1

    processor.stock.chat_template += "<think>\n{% if not enable_thinking %}</think>{% endif %}"
    for think, ending in ((True, "assistant\n<think>\n"), (False, "</think>")):
        processor.start_replies(think)
        assert processor.template_text(["?"]).endswith(ending)
    assert processor.decode(processor.reply("<|image_pad|>")[:-1]) == "<|image_pad|>"
    assert 3 not in processor.reply("<|image_pad|>")


GRADED = """
def reward(completion, row):
    [image] = row["pil_images"]
    red = image.getpixel((0, 0))[0] / 255
    return {"reward": sum(completion.encode()) % 5, "accuracy": red, "size": len(completion), "score": 2}

def batch(completions, rows):
    assert not any(dict.__contains__(row, "pil_images") for row in rows)
    with open("calls.jsonl", "a") as log:
        print([row["answer"] for row in rows], file=log)
    return list(map(reward, completions, rows))
"""


def test_a_batch_reward_is_called_once_a_rank_and_trains_as_the_plain_one_does(tiny):
    Path("mine.py").write_text(GRADED)
    train.main(own_flags(tiny, "each", "--steps 1"))
    batched = ["--reward=", "--batch-reward=mine.py:batch"]
    train.main([*own_flags(tiny, "batch", "--steps 1"), *batched])
    assert history(Path("batch")) == history(Path("each"))
    _, step, _ = lines("calls.jsonl")
    assert step == [answer for answer in step[::3] for _ in range(3)] and len(step) == 12
    run_ranks(2, train.main, [*own_flags(tiny, "two", "--steps 1"), *batched])
    assert [len(call) for call in lines("calls.jsonl")[3:]].count(6) == 2

    Path("mine.py").write_text("def batch(completions, rows): return [{'reward': 1}]")
    with pytest.raises(SystemExit, match="given 4 completions from val.jsonl.*a dict for each"):
        train.main([*own_flags(tiny, "short"), *batched])


def test_evaluation_with_the_reward_gives_validations_figures_and_the_report_shows_both(tiny, capsys):
    Path("mine.py").write_text(GRADED)
    for name in ("train.jsonl", "val.jsonl"):
        write_lines(Path(name), [row | {"answer": None} for row in lines(name)])
    train.main(own_flags(tiny, "run"))
    assert "\nsize " in capsys.readouterr().out
    asked = "--benchmark questions=val.jsonl --max-new-tokens 5 --max-pixels 16384"
    evaluate.main(f"--model {tiny('qwen')} {asked} --reward mine.py:reward --out before".split())
    run_ranks(2, evaluate.main, f"--model run/model {asked} --reward mine.py:reward --out after".split())
    reds = [noise(30, 30, n).getpixel((0, 0))[0] / 255 for n in range(6, 10)]
    first, *_, last = history(Path("run"))
    for out, check in (("before", first), ("after", last)):
        scores = results(out)
        assert scores["score"] == approx(100 * sum(reds) / 4) and scores["a"] == approx(100 * check["val"]["a"])
        assert (scores["size"], scores["reward/score"]) == (approx(check["val_terms"]["size"]), 2)
    evaluate.main("--score questions=after/questions.tsv --out after".split())
    assert results("after") == scores

    report.main(["run", "before", "after"])
    page = Path("run/report.html").read_text("utf-8")
    assert (
        f"{first['val_terms']['size']:.3f} → {last['val_terms']['size']:.3f}" in page and "less before, paired" in page
    )


def test_saved_replies_follow_the_options_the_template_and_the_weights(tiny):
    model = Path(shutil.copytree(tiny("qwen"), "model"))
    argv = "--model model --benchmark questions=q.jsonl --likelihood --out eval".split()
    for answers in (["red", "blue"], ["red", "green"]):
        write_lines(
            Path("q.jsonl"),
            [row | {"answer": each, "task": "a"} for row, each in zip(lines("val.jsonl"), answers, strict=False)],
        )
        evaluate.main(argv)
    assert "blue" not in Path("eval/questions.tsv").read_text()
    for name in ("chat_template.jinja", "pytorch_model.bin"):
        before = (model / name).read_bytes() if (model / name).exists() else b""
        (model / name).write_bytes(before + b" ")
        with pytest.raises(SystemExit, match="another model"):
            evaluate.main(argv)
        (model / name).write_bytes(before)


def test_a_folder_with_an_adapter_is_refused_and_an_export_that_does_not_load_is_not_announced(tiny, monkeypatch):
    model = Path(shutil.copytree(tiny("qwen"), "model"))
    (model / "adapter_config.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds an adapter"):
        train.main(flags(model, "train.jsonl", "run"))

    monkeypatch.setattr(export, "save_tensors", lambda tensors, file: file.write_text(""))
    with pytest.raises(SystemExit, match="could not export.*damaged.*safe in"):
        train.main(flags(tiny("qwen"), "train.jsonl", "run", "--steps 1"))
    assert not Path("run/model").exists()
