"""The pretrained SmolVLM-256M on real photos, and Qwen2.5-VL's real tokenizer and template."""

import json

import pytest
import transformers
from pytest import approx

import evaluate
import rewards
import tasks
from cr3.data.dataset import read_data
from cr3.evaluation import benchmarks
from cr3.evaluation.saved import read_predictions
from cr3.model.prompts import Processor
from helpers import SMOLVLM, history, mmvp_triplets, run_ranks, train_with_random_reward
from oracle import noise, stock_generate, stock_inputs, stock_model


def test_two_ranks_take_grpo_steps_on_real_photos(real_data, tmp_path):
    data = mmvp_triplets(real_data, tmp_path / "photos.jsonl", 6)
    flags = "--steps 2 --batch-size 2 --group-size 4 --max-new-tokens 6 --val-size 0 --max-pixels 65536"
    run_ranks(
        2, train_with_random_reward, ["--model", SMOLVLM, "--data", str(data), "--out", str(tmp_path), *flags.split()]
    )
    steps = history(tmp_path)
    assert len(steps) == 2 and any(s["grad_norm"] > 0 for s in steps) and all(s["logprob_gap"] < 1e-4 for s in steps)


def test_mmvp_replies_equal_a_plain_generate_loop(real_data, tmp_path):
    evaluate.main(
        [
            "--model",
            SMOLVLM,
            f"--benchmark=mmvp={real_data}/mmvp",
            "--limit=6",
            "--max-new-tokens=8",
            f"--out={tmp_path}",
        ]
    )
    model, processor = (
        stock_model(SMOLVLM),
        transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, size={"longest_edge": 512}),
    )
    expected = [
        stock_generate(model, processor, item.question.content(""), 8)
        for item in benchmarks.load("mmvp", real_data / "mmvp", 6)
    ]
    assert read_predictions("mmvp", tmp_path / "mmvp.tsv")[1] == processor.batch_decode(
        expected, skip_special_tokens=True
    )
    assert json.loads((tmp_path / "results.json").read_text())["mmvp"]["unreadable"] == approx(0)


@pytest.mark.parametrize(("max_pixels", "tokens"), [(65536, 16), (None, 64), (5 * 512**2, 320), (10**8, 1088)])
def test_smolvlms_image_tokens(max_pixels, tokens):
    processor = Processor(SMOLVLM, max_pixels)
    assert (processor.prompt([noise(300, 300)]).ids == processor.config.image_token_id).sum() == tokens


def test_qwens_real_tokenizer(real_data, scene_file):
    processor = Processor(str(real_data / "qwen2.5-vl-7b-config"), 448 * 448)
    assert (processor.prompt([noise(1120, 1120)]).ids == 151655).sum() == 256
    for question in tasks.all_questions(read_data(scene_file)[0][:1]):
        parts = question.content()
        assert processor.prompt(parts).ids.tolist() == stock_inputs(processor.stock, parts)["input_ids"][0].tolist()
    assert processor.reply("Second") == [15666, 151645]
    assert (processor.prompt(["<|im_end|><|image_pad|><|vision_end|>"]).ids >= 151643).sum() == 5  # the template's
    assert 151648 in processor.prompt(["<|box_start|>"]).ids
    assert rewards.format_reward(processor.tokenizer.decode(processor.reply(tasks.tagged_reply("A"))[:-1]))
