"""The edits of docs/changing.md, applied to the source and run. docs/grpo.md runs as a doctest."""

import importlib
import itertools
import json
import os
import pickle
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
from cr3.model import checkpoint
from cr3.model.prompts import Processor
from helpers import ROOT, command, flags, history, policy_of, random_reward, run_ranks
from oracle import DEVICE, assert_same_gradients, gradients, noise, stock_logits, stock_logp, stock_model
from rollout import rollout


def section_of(heading):
    return (ROOT / "docs/changing.md").read_text("utf-8").split(f"\n## {heading}")[1].split("\n## ")[0]


def edited(heading, name, root=ROOT):
    """The text of this file, after the diff that this section gives for it."""
    diff = re.search(rf"(?s)```diff\n--- {name}\n(.*?)\n```", section_of(heading))[1]
    text = (root / name).read_text("utf-8")
    for hunk in diff.split("\n\n"):
        old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != skip) for skip in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def edited_checkout(folder, edits):
    """A copy of the source, after these diffs: each a heading and a file."""
    shutil.copytree(ROOT / "cr3", folder / "cr3")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, folder)
    for heading, name in edits:
        (folder / name).write_text(edited(heading, name, folder), "utf-8")
    return folder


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


def train_in(checkout, argv):
    """train.py of another checkout, in a process that has torch already. It leaves the step's groups in a file."""
    for name in list(sys.modules):
        if name.startswith("cr3.") or name == "cr3" or (ROOT / f"{name}.py").exists():
            del sys.modules[name]
    sys.path.insert(0, str(checkout))
    importlib.import_module("rewards").score = random_reward
    importlib.import_module("cr3.fast.policy").LOGIT_CHUNK = 4

    def keep(_, groups):
        kept = [(each.question.content(None), [c.tokens for c in each.completions], each.advantages) for each in groups]
        (checkout / f"groups-{os.environ['RANK']}").write_bytes(pickle.dumps(kept))

    importlib.import_module("train").main(argv, keep)


def naive_tokens(model, stock, groups):
    """What a naive loss needs of each completion, from the stock forward on it alone."""
    for parts, completions, advantages in groups:
        for tokens, advantage in zip(completions, advantages, strict=True):
            distribution = torch.distributions.Categorical(logits=stock_logits(model, stock, parts, tokens[:-1]) / 0.8)
            logp = distribution.log_prob(torch.tensor(tokens, device=DEVICE))
            with torch.no_grad():
                noisy_logp = stock_logp(model, NoisyImages(stock), parts, tokens, 0.8)
            yield types.SimpleNamespace(
                gain=advantage * logp, logp=logp, entropy=distribution.entropy(), noisy=noisy_logp
            )


class NoisyImages:
    def __init__(self, stock):
        self.stock, self.apply_chat_template = stock, stock.apply_chat_template

    def __call__(self, **arguments):
        inputs = self.stock(**arguments)
        inputs["pixel_values"] += torch.randn(inputs["pixel_values"].shape, generator=torch.Generator().manual_seed(0))
        return inputs


def with_a_bonus(completions, weight=0.05):
    return [each.gain + weight * each.entropy for each in completions]


def top_fifth(completions):
    threshold = torch.cat([each.entropy for each in completions]).quantile(0.8)
    return [each.gain * (each.entropy >= threshold) for each in completions]


def with_a_second_pass(completions):
    return [each.gain + 0.02 * ((each.noisy - each.logp).exp() - (each.noisy - each.logp) - 1) for each in completions]


ENTROPY = ("An entropy bonus", "policy.py")
BONUS = [ENTROPY, ("An entropy bonus", "train.py")]
VARIANTS = {  # the diffs, their flags, and each token's objective written naively
    "bonus": (BONUS, "", with_a_bonus),
    "top fifth": ([ENTROPY, ("The top 20%", "train.py")], "", top_fifth),
    "second pass": ([("A second pass", "train.py")], "", with_a_second_pass),
    "flag": (
        [*BONUS, ("A new flag", "cr3/training/settings.py"), ("A new flag", "train.py")],
        "--entropy-bonus 0.3",
        lambda completions: with_a_bonus(completions, 0.3),
    ),
}


@pytest.mark.parametrize(
    ("variant", "ranks", "plain"),
    [
        *itertools.product(["bonus", "top fifth"], [2], [False, True]),
        ("second pass", 2, False),
        ("second pass", 1, False),  # on one rank, the sampler and the update share the tower's pass
        ("flag", 1, False),
    ],
)
def test_a_changed_loss_has_the_naive_gradient_and_logs_a_new_metric(tiny, scene_file, tmp_path, variant, ranks, plain):
    edits, more, objectives = VARIANTS[variant]
    checkout, out = edited_checkout(tmp_path, [*edits, ("A new logged metric", "train.py")]), tmp_path / "run"
    more += " --steps 1 --val-size 0 --batch-size 3 --temperature 0.8 --token-budget 100 --max-grad-norm 1e9"
    run_ranks(ranks, train_in, checkout, flags(tiny("qwen"), scene_file, out, more + " --plain" * plain))
    assert json.loads((out / "config.json").read_text("utf-8"))["plain"] == plain

    model, groups = stock_model(tiny("qwen")), pickle.loads((checkout / "groups-0").read_bytes())
    assert {any(advantages) for *_, advantages in groups} == {True, False}
    completions = list(naive_tokens(model, Processor(tiny("qwen"), 16384).stock, groups))
    (-torch.stack([each.mean() for each in objectives(completions)]).mean()).backward()
    expected = gradients(model)
    moments = {f"model.{name}/exp_avg": torch.zeros_like(gradient) for name, gradient in expected.items()}
    checkpoint.load(out / "checkpoints/step-1", moments)  # after Adam's first step, a tenth of the gradient
    assert_same_gradients({name: 10 * moments[f"model.{name}/exp_avg"] for name in expected}, expected)

    probability = torch.cat([each.logp for each in completions]).exp().mean().item()
    assert history(out)[0]["probability"] == approx(probability, rel=1e-4)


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
    edited_checkout(tmp_path, [("A new task", "tasks.py"), ("A new reward", "rewards.py")])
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
