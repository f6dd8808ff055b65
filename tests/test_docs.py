"""The edits of docs/changing.md, applied to the source and run. docs/grpo.md runs as a doctest."""

import re
import sys
import types

import pytest
import torch
import transformers
from pytest import approx
from test_trl import assert_same_loss, make_trainer

import random_models
from helpers import ROOT, command, flags, history
from internals import families
from internals.stock_check import check_against_stock
from oracle import noise, stock_logp, stock_model
from policy import Processor, load_policy
from rollout import rollout


def edited(heading):
    """The name and new text of the file that this section's diff changes."""
    section = (ROOT / "docs/changing.md").read_text().split(f"\n## {heading}")[1]
    name, diff = re.search(r"(?s)```diff\n--- (\S+)\n(.*?)\n```", section).groups()
    text = (ROOT / name).read_text()
    for hunk in diff.split("\n\n"):
        old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != skip) for skip in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return name, text


def edited_module(heading, monkeypatch):
    module = types.ModuleType("edited")
    monkeypatch.setitem(sys.modules, "edited", module)
    exec(edited(heading)[1], vars(module))
    return module


@pytest.mark.parametrize(
    ("heading", "options"),
    [
        ("DAPO", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("Dr. GRPO", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ("GSPO", {"importance_sampling_level": "sequence"}),
    ],
)
def test_the_loss_variants_equal_trls(tiny, tmp_path, monkeypatch, heading, options):
    trainer = make_trainer(tiny, tmp_path, **options)
    trainer.max_completion_length = 1024  # Dr. GRPO's constant
    assert_same_loss(trainer, edited_module(heading, monkeypatch))


def test_a_new_task_and_a_new_reward(tiny, scene_file, tmp_path):
    for name, text in [
        *((file.name, file.read_text()) for file in ROOT.glob("*.py")),
        edited("A new task"),
        edited("A new reward"),
    ]:
        (tmp_path / name).write_text(text)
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

    module, parts = edited_module("Another model family", monkeypatch), [noise(50, 40), noise(40, 50, 1), "Which?"]
    monkeypatch.setattr(families, "BY_MODEL_TYPE", module.BY_MODEL_TYPE)
    policy = load_policy(str(tmp_path), processor := Processor(str(tmp_path)))
    check_against_stock(policy)
    [group] = rollout(policy, [prompt := processor.prompt(parts)], 4, group_size=3, seeds=[0])
    for completion, trained in zip(group, policy([prompt] * 3, [c.tokens for c in group]), strict=True):
        stock = stock_logp(stock_model(tmp_path), processor.stock, parts, completion.tokens).tolist()
        assert completion.logp == approx(stock, abs=1e-4) and trained.tolist() == approx(stock, abs=1e-4)


def test_the_example_of_a_family_is_the_real_one():
    section = (ROOT / "docs/changing.md").read_text().split("\n## Another model family")[1]
    assert re.search(r"(?s)```python\n(.*?)```", section)[1] in (ROOT / "internals/families.py").read_text()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    assert len(links) > 20
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            assert anchor in [h.lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", target.read_text())], (
                link
            )
