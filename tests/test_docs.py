"""The edits of docs/changing.md, applied to the source and run. docs/grpo.md runs as a doctest."""

import os
import re
import shutil
import sys
import types
from unittest.mock import Mock

import pytest
import torch
import transformers
from pytest import approx
from test_trl import assert_same_loss, make_trainer

import random_models
import rewards
from cr3 import fsdp
from cr3.fast import families
from cr3.model.prompts import Processor
from helpers import ROOT, command, flags, history, policy_of, random_reward, run_ranks
from oracle import noise, stock_logp, stock_model
from rollout import rollout


def edited(heading, name):
    """The text of this file, after the diff that this section gives for it."""
    section = (ROOT / "docs/changing.md").read_text().split(f"\n## {heading}")[1].split("\n## ")[0]
    diff = re.search(rf"(?s)```diff\n--- {name}\n(.*?)\n```", section)[1]
    text = (ROOT / name).read_text()
    for hunk in diff.split("\n\n"):
        old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != skip) for skip in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def edited_module(heading, name):
    module = sys.modules["edited"] = types.ModuleType("edited")  # a dataclass looks its module up
    exec(edited(heading, name), vars(module))
    return sys.modules.pop("edited")


@pytest.mark.parametrize(
    ("heading", "options"),
    [
        ("DAPO", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("Dr. GRPO", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ("GSPO", {"importance_sampling_level": "sequence"}),
    ],
)
def test_the_loss_variants_equal_trls(tiny, tmp_path, heading, options):
    trainer = make_trainer(tiny, tmp_path, **options)
    trainer.max_completion_length = 1024  # Dr. GRPO's constant
    assert_same_loss(trainer, edited_module(heading, "grpo.py"))


def train_with_dynamic_sampling(argv):
    """Of each step's 4 questions a round, one is untied, so it takes 4 rounds. On 2 ranks, one rank has none."""
    train = edited_module("DAPO", "train.py")
    sample_groups, sampled = train.sample_groups, []

    def one_untied(*arguments):
        groups = sample_groups(*arguments)
        for index, group in enumerate(groups):
            group.advantages[:] = [1.0, -1.0, 0.0] if (fsdp.rank(), index) == (0, 0) else [0.0] * 3
        sampled.extend(groups)
        return groups

    train.sample_groups, train.grpo_update = one_untied, Mock(wraps=train.grpo_update)
    train.main(argv)
    samples = train.grpo_update.call_args.args[2]
    assert len(sampled) == 8 and len({(group.question.id, group.question.task) for group in sampled}) == 8
    assert len(samples) == [12, 0][int(os.environ["RANK"])]
    assert [sample.weight for sample in samples] == approx([1 / (12 * len(sample.tokens)) for sample in samples])


def test_dynamic_sampling_fills_the_batch_with_untied_groups(tiny, scene_file, tmp_path):
    run_ranks(2, train_with_dynamic_sampling, flags(tiny("qwen"), scene_file, tmp_path, "--steps 1 --val-size 0"))
    [step] = history(tmp_path)
    assert step["tied_groups"] == 0.75 and step["grad_norm"] > 0


def test_top_p_keeps_the_likeliest_tokens():
    module = edited_module("Top-p", "rollout.py")
    drawn = module.choose(torch.tensor([[0.05, 0.6, 0.02, 0.33]]).log(), torch.linspace(0, 0.999, 93)[None])
    assert drawn[0].bincount().tolist() == [0, 60, 0, 33]


def train_after_a_variant(heading, argv):
    if heading:
        exec(edited(heading, "grpo.py"), vars(sys.modules["grpo"]))
    edited_module(heading, "train.py").main(argv) if heading == "DAPO" else sys.modules["train"].main(argv)


def test_the_variants_leave_supervised_steps_alone(tiny, scene_file, tmp_path):
    found = []
    for heading in (None, "DAPO", "Dr. GRPO"):
        argv = flags(tiny("qwen"), scene_file, tmp_path, "--format-warmup 2 --steps 0 --val-size 0 --overwrite")
        run_ranks(1, train_after_a_variant, heading, argv)
        found.append(history(tmp_path))
    assert found[0] == found[1] == found[2]


def test_a_temperature_that_falls(tiny, scene_file, tmp_path, monkeypatch):
    monkeypatch.setattr(rewards, "score", random_reward)
    train, seen = edited_module("A temperature", "train.py"), []
    train.rollout = lambda policy, *rest: seen.append(rest[-1]) or rollout(policy, *rest)
    train.main(flags(tiny("qwen"), scene_file, tmp_path, "--steps 2 --val-size 0 --temperature 0.5"))
    assert seen == approx([0.495, 0.49005])
    assert all(step["logprob_gap"] < 1e-4 and step["grad_norm"] > 0 for step in history(tmp_path))


def test_a_new_task_and_a_new_reward(tiny, scene_file, tmp_path):
    shutil.copytree(ROOT / "cr3", tmp_path / "cr3")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    (tmp_path / "tasks.py").write_text(edited("A new task", "tasks.py"))
    (tmp_path / "rewards.py").write_text(edited("A new reward", "rewards.py"))
    command([sys.executable, "train.py", *flags(tiny("qwen"), scene_file, "run", "--steps 1")], cwd=tmp_path)
    _, step, check = history(tmp_path / "run")
    assert step["tasks"]["wrong-caption"] == 1 and check["mix"]["wrong-caption"] == approx(0.25)
    assert step["reward"] == approx(0.1 * step["brevity"]) and step["grad_norm"] > 0


def test_a_new_family(tmp_path, monkeypatch):
    smol = random_models.make_processor("smolvlm", 64)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, smol.tokenizer, chat_template=smol.chat_template, **options).save_pretrained(
        tmp_path
    )
    tower = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    text = random_models.decoder(64, 96, 2, 4, 2, vocab_size=608, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=tower, text_config=text, image_token_index=3)
    ).save_pretrained(tmp_path)

    llava = edited_module("Another model family", "cr3/fast/families.py").BY_MODEL_TYPE["llava"]
    monkeypatch.setitem(families.BY_MODEL_TYPE, "llava", llava)
    parts = [noise(50, 40), noise(40, 50, 1), "Which?"]
    policy = policy_of(str(tmp_path), processor := Processor(str(tmp_path)))
    [group] = rollout(policy, [prompt := processor.prompt(parts)], 4, group_size=3, seeds=[0])
    for completion, trained in zip(group, policy.logp([prompt] * 3, [c.tokens for c in group]), strict=True):
        stock = stock_logp(stock_model(tmp_path), processor.stock, parts, completion.tokens).tolist()
        assert completion.logp == approx(stock, abs=1e-4) and trained.tolist() == approx(stock, abs=1e-4)


def test_the_example_of_a_family_is_the_real_one():
    section = (ROOT / "docs/changing.md").read_text().split("\n## Another model family")[1]
    assert re.search(r"(?s)```python\n(.*?)```", section)[1] in (ROOT / "cr3/fast/families.py").read_text()


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    assert len(links) > 20
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], link
