"""The algorithm, checked against arithmetic done by hand and against stock transformers. Offline.

Read it in order: rewards (Eq. 3), advantages (Eq. 1), the loss (Eq. 2), tasks and their mix (Table 2, Eq. 4). Then come
whole steps of train.py beside the same equations written out naively, both policies against the stock
forward, and last a model that learns.
"""

import json
import math
import random
import re
from collections import Counter
from statistics import mean, stdev
from unittest.mock import Mock

import pytest
import torch
from pytest import approx

import grpo
import mixer
import rewards
import tasks
import train
from cr3.fast.families import grid_positions
from cr3.fast.packing import parts_of
from cr3.model.export import Export
from cr3.model.prompts import Processor
from cr3.training import supervised
from cr3.training.batches import Sample, pack
from cr3.training.learner import Learner
from cr3.training.metrics import of_groups
from cr3.training.settings import Settings
from oracle import (
    DEVICE,
    assert_same_gradients,
    gradients,
    noise,
    stock_generate,
    stock_inputs,
    stock_logp,
    stock_model,
    stock_samples,
)
from policy import log_probs
from random_models import FAMILIES
from rollout import choose, rollout

# Eq. 3: rewards


@pytest.mark.parametrize(
    ("completion", "accuracy", "format_"),
    [
        ("<think>Hm.</think><answer>A</answer>", 1, 1),
        (" <think>Two\nlines.</think>\n<answer> a </answer>\n", 1, 1),
        ("<think>Hm.</think><answer>B</answer>", 0, 1),
        ("<think>Hm.</think><answer></answer>", 0, 1),
        ("<think>Hm.</think><answer>A or B</answer>", 0, 1),
        ("<think>Hm.</think><answer>Answer</answer>", 0, 1),
        ("<answer>A</answer>", 1, 0),
        ("<answer>A</answer><think>Hm.</think>", 1, 0),
        ("<think>Hm.</think>So: <answer>A</answer>", 1, 0),
        ("<think>Hm.</think><answer>A</answer> Done.", 1, 0),
        ("<think>Hm.</think><answer>A</answer><answer>B</answer>", 0, 0),
        ("<think><answer>A</answer></think><answer>A</answer>", 0, 0),
        ("<think>Hm.</think><answer>A", 0, 0),
        ("A", 0, 0),
    ],
)
def test_rewards(completion, accuracy, format_):
    assert rewards.accuracy_reward(completion, "A") == accuracy
    assert rewards.format_reward(completion) == format_
    assert rewards.score(completion, "A", format_weight=0.3)["reward"] == approx(accuracy + 0.3 * format_)


def test_a_nan_reward_names_its_term_and_row(monkeypatch):
    monkeypatch.setattr(rewards, "format_reward", lambda completion: math.nan)
    with pytest.raises(ValueError, match="data.jsonl:7: the format reward is nan"):
        train.reward("text", tasks.Question("", "", ("?",), "A", source="data.jsonl:7"), 1.0)


# Eq. 1: advantages


def test_advantages():
    # Mean 1/4. Sample deviation sqrt((2 * 0.75² + 6 * 0.25²) / 7) = 0.46291, plus 1e-4.
    advantages = grpo.group_advantages(torch.tensor([[1.0, 1, 0, 0, 0, 0, 0, 0], [0.35] * 8]))
    assert advantages[0].tolist() == approx([1.6198] * 2 + [-0.5399] * 6, abs=1e-4)
    assert advantages[1].tolist() == [0] * 8
    with pytest.raises(ValueError, match="at least 2"):
        grpo.group_advantages(torch.ones(3, 1))


# Eq. 2: the loss


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.5, 1, -1.2, 0), (1.5, -1, 1.5, 1.5), (0.5, 1, -0.5, -0.5), (0.5, -1, 0.8, 0), (1.1, 2, -2.2, -2.2)],
)
def test_the_clip_stops_only_moves_that_already_went_the_right_way(ratio, advantage, loss, gradient):
    logp = torch.tensor([[math.log(ratio)]], requires_grad=True)
    value = grpo.grpo_loss(logp, torch.zeros(1, 1), torch.tensor([advantage]), torch.ones(1, 1))
    value.backward()
    assert (value.item(), logp.grad.item()) == approx((loss, gradient))


def test_each_completion_counts_equally_whatever_its_length():
    mask, zeros = torch.tensor([[1, 0, 0], [1, 1, 1]]), torch.zeros(2, 3)
    assert grpo.grpo_loss(zeros, zeros, torch.tensor([-4.0, -1.0]), mask).item() == approx(2.5)  # by token: 1.75


def test_on_policy_the_loss_is_zero_and_the_gradient_is_not():
    logp = torch.full((2, 2), -1.0, requires_grad=True)
    loss = grpo.grpo_loss(logp, logp.detach(), torch.tensor([1.0, -1.0]), torch.tensor([[1, 1], [1, 0]]))
    loss.backward()
    assert loss.item() == approx(0) and logp.grad.tolist() == [[-0.25, -0.25], [0.5, 0]]


def test_the_kl_term_and_overflow_in_padding():
    logp = torch.tensor([[math.log(0.25), -200, 200]], requires_grad=True)
    old, ref = torch.tensor([[math.log(0.25), 0, 0]]), torch.tensor([[math.log(0.5), 0, 0]])
    loss = grpo.grpo_loss(logp, old, torch.zeros(1), torch.tensor([[1, 0, 0]]), beta=0.1, ref_logp=ref)
    loss.backward()
    assert loss.item() == approx(0.1 * (2 - math.log(2) - 1)) and logp.grad[0].tolist() == approx([-0.1, 0, 0])


@pytest.mark.parametrize("length", [2, 3])  # at 2, [N, T] is square, and a wrong broadcast would raise nothing
def test_advantages_may_differ_from_token_to_token(length):
    logp = torch.zeros(2, length, requires_grad=True)
    advantages = torch.tensor([[1.0, 2, 3], [-1, -2, -3]])[:, :length]
    grpo.grpo_loss(logp, logp.detach(), advantages, torch.ones(2, length)).backward()
    torch.testing.assert_close(logp.grad, -advantages / (2 * length))
    with pytest.raises(ValueError, match="for each token"):
        grpo.grpo_loss(logp, logp.detach(), advantages[:, None], torch.ones(2, length))


# Table 2 and Eq. 4: tasks and their mix

TRIPLETS = [tasks.Triplet(str(n), b"+%d" % n, f"yes{n}.", b"-%d" % n, f"no{n}.") for n in range(600)]


def shown(question):
    return " ".join("".join(p if isinstance(p, str) else f"[{p.decode()}] " for p in question.parts).split())


def test_the_prompts_are_those_of_table_2():
    assert [(shown(q), q.answer) for q in (tasks.make_question(TRIPLETS[0], task, True) for task in tasks.TASKS)] == [
        ("First image: [-0] Second image: [+0] Which image best matches the caption below? Caption: yes0. "
         "Output the final answer with First or Second.", "Second"),
        ("[+0] Which caption best describes the given image? A. no0. B. yes0. "
         "Output the final answer with the option's letter A or B.", "B"),
        ("[+0] Does the below caption precisely describe the given image? Caption: no0. "
         "Output the final answer with Yes or No.", "No"),
    ]  # fmt: skip


def test_an_epoch_asks_each_triplet_once_with_right_and_balanced_answers():
    deck = tasks.Deck(TRIPLETS, seed=0)
    questions = [question for task in tasks.TASKS * 200 for question in deck.deal(task)]
    assert sorted(int(question.id) for question in questions) == list(range(600))
    for question in questions:  # the first choice is right just when the first image and first caption belong together
        assert f"yes{question.id}." in question.text or f"no{question.id}." in question.text  # hard negatives only
        first_caption_is_positive = (question.text + "yes").index("yes") < (question.text + "no").index("no")
        assert (question.answer == question.choices[0]) == (
            question.images[0].startswith(b"+") == first_caption_is_positive
        )
    answers = Counter(question.answer for question in questions)
    assert answers["Yes"] == answers["No"] == 100 and 80 < answers["A"] < 120 and 80 < answers["First"] < 120


@pytest.mark.parametrize("task", tasks.TASKS)
def test_a_mirror_image_has_the_same_images_and_the_other_answer(task):
    four = tasks.Deck(TRIPLETS, seed=0, mirror=True).deal(task)
    for one, other in (four[:2], four[2:]):
        assert set(one.images) == set(other.images) and {one.answer, other.answer} == set(one.choices)
    for cue in (lambda question: question.text, lambda question: tuple(question.images)):  # neither alone predicts
        assert len({cue(question) for question in four}) == 2
        assert len({(cue(question), question.answer) for question in four}) == 4


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_the_mix_is_equation_4_as_printed(count):
    scores = {str(task): random.Random(task).random() for task in range(count)}
    products = {i: math.prod(s + 0.1 for j, s in scores.items() if j != i) for i in scores}
    mix = mixer.task_proportions(scores, 0.1)
    assert mix == approx({i: product / sum(products.values()) for i, product in products.items()})
    drawn = Counter(task for seed in range(2000) for task in mixer.draw_tasks(mix, 3, random.Random(seed)))
    assert {task: drawn[task] / 6000 for task in mix} == approx(mix, abs=0.02) and drawn.total() == 6000


# Whole steps, against the paper written out naively

FORMAT_PROMPT = (
    "\nFirst output the thinking process in <think> </think> tags"
    " and then output the final answer in <answer> </answer> tags."
)
HABITS = {  # what the model below says to each prompt. The second's replies earn nothing, so its groups tie.
    "Which caption?": [
        *["<think>Let me look.</think><answer>A</answer>"] * 4,
        "<think></think><answer>B</answer>",
        "<answer>A</answer>",
        "<think>Let me look. Let me look. Let me look. Let me look.</think>",
    ],
    "Which image?": ["The first", "The second image below", "No"],
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Four images, and in model/ a tiny model whose replies are right or wrong, well formed or not, long or short."""
    folder = tmp_path_factory.mktemp("habits")
    questions, replies = [], []
    for n in range(4):
        noise(56, 56, n).save(folder / f"{n}.png")
        questions += [tasks.Question("", "", (folder / f"{n}.png", prompt), "") for prompt in HABITS]
        replies += HABITS.values()
    learner = learner_for(tiny("qwen", spread=0.05), "qwen", freeze_vision=True)
    samples = supervised.samples(learner, questions, replies, None)
    for step in range(60):
        supervised.raise_log_probs(learner, samples, lr=0.01 * (1 - step / 60))
    Export(learner.policy.model, learner.policy.processor, {}).write(folder / "model")
    return folder


def train_on(rows, model, folder, flags):
    """The whole of train.py. Returns the lines of its metrics.jsonl."""
    data, run = folder / "data.jsonl", folder / "run"
    data.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    train.main([f"--model={model}", f"--data={data}", f"--out={run}", *flags.split()])
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]


def equation_3(text, gold, lambda_):
    well_formed = re.fullmatch(r"<think>.*</think><answer>.*</answer>", text) and text.count("think>") == 2
    right = re.findall(r"<answer>(.*?)</answer>", text) == [gold]
    return right + lambda_ * bool(well_formed and text.count("answer>") == 2)


def equation_1(rewards):
    return [(reward - mean(rewards)) / (stdev(rewards) + 1e-4) for reward in rewards]


def equation_2(logp, old_logp, ref_logp, advantage, epsilon, beta):
    """One completion's term: the mean over its tokens."""
    ratio = (logp - old_logp).exp()
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
    kl = (ref_logp - logp).exp() - (ref_logp - logp) - 1
    return (surrogate - beta * kl).mean()


@pytest.mark.parametrize(("beta", "plain"), [(0.0, False), (0.5, False), (0.5, True)])
def test_two_whole_steps_are_equations_1_to_3_on_the_stock_model(folder, beta, plain):
    settings = Settings(
        str(folder / "model"), steps=2, batch_size=3, group_size=5, max_new_tokens=20, temperature=0.9, lr=1e-3,
        clip=0.1, beta=beta, format_weight=0.3, updates_per_rollout=2, max_grad_norm=0.1, token_budget=200,
        plain=plain,
    )  # fmt: skip
    learner = Learner(settings, Processor(settings.model), DEVICE)
    asked = [("Which caption?", "A"), ("Which caption?", "B"), ("Which image?", "A")]
    rows = [tasks.Question("", "all", (folder / f"{n}.png", text), gold) for n, (text, gold) in enumerate(asked)]
    deck = tasks.Deck(rows, seed=0)

    processor = learner.policy.processor.stock
    model, reference = stock_model(settings.model), stock_model(settings.model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)

    def logp(network, question, tokens):
        image, text = question.parts
        return stock_logp(network, processor, [image, text + FORMAT_PROMPT], tokens, temperature=0.9)

    for step, lr in [(1, 1e-3), (2, 5e-4)]:
        metrics, groups = train.train_step(learner, settings, step, {"all": 1.0}, deck)
        metrics |= of_groups(groups)

        terms = []  # for each completion, what stays fixed during the updates
        for group in groups:
            texts = processor.batch_decode([c.tokens for c in group.completions], skip_special_tokens=True)
            advantages = equation_1([equation_3(text, group.question.answer, 0.3) for text in texts])
            for completion, advantage in zip(group.completions, advantages, strict=True):
                assert completion.tokens[-1] == processor.tokenizer.eos_token_id or len(completion.tokens) == 20
                with torch.no_grad():
                    old_logp = logp(model, group.question, completion.tokens)
                    ref_logp = logp(reference, group.question, completion.tokens)
                assert completion.logp == approx(old_logp.tolist(), abs=1e-3)  # it was sampled from the old policy
                terms.append((group.question, completion.tokens, old_logp, ref_logp, advantage))

        for _ in range(2):
            objective = 0
            for question, tokens, old_logp, ref_logp, advantage in terms:
                objective += equation_2(logp(model, question, tokens), old_logp, ref_logp, advantage, 0.1, beta) / 15
            optimizer.zero_grad()
            (-objective).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()

        assert (metrics["loss"], metrics["grad_norm"]) == approx((-objective.item(), norm.item()), rel=2e-3, abs=1e-6)
        ours, naive, start = (flat_parameters(each) for each in (learner.policy.model, model, reference))
        assert (ours - naive).norm() < 0.01 * (naive - start).norm()
        # The step had everything that could go wrong in it:
        assert 0 < metrics["tied_groups"] < 1 and 0 < metrics["format"] < 1 and metrics["clip_fraction"] > 0
        assert len(terms) == 15 and len({len(tokens) for _, tokens, *_ in terms}) > 2


def flat_parameters(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_validation_re_mixes_the_next_batches_by_equation_4(folder, tmp_path, monkeypatch):
    """Greedily the model always answers A, so it scores 1 on the easy task, 1/2 on the fair one and 0 on the hard."""
    rows = []
    for n in range(4):
        for task, answers in {"easy": "AA", "fair": "AB", "hard": "BB"}.items():
            row = {"images": [str(folder / f"{n}.png")], "prompt": "Which caption?", "task": task}
            rows += [row | {"answer": answer} for answer in answers]
    calls = {"grpo_step": Mock(wraps=train.grpo_step), "validate": Mock(wraps=train.validate)}
    for name, spy in calls.items():
        monkeypatch.setattr(train, name, spy)

    flags = "--lr 0 --steps 4 --eval-every 2 --val-size 6 --alpha 0.5"
    flags += " --batch-size 11 --group-size 2 --max-new-tokens 20"
    before, step_1, step_2, between, step_3, step_4, after = train_on(rows, folder / "model", tmp_path, flags)

    assert before["val"] == between["val"] == after["val"] == {"easy": 1, "fair": 0.5, "hard": 0}
    assert before["mix"] == approx({"easy": 1 / 3, "fair": 1 / 3, "hard": 1 / 3})
    assert {*step_1["tasks"].values(), *step_2["tasks"].values()} == {3, 4}
    # With α = 1/2, the products of Eq. 4 are 1 × 1/2, 3/2 × 1/2 and 3/2 × 1, which are as 2 : 3 : 6.
    assert between["mix"] == approx({"easy": 2 / 11, "fair": 3 / 11, "hard": 6 / 11})
    assert step_3["tasks"] == step_4["tasks"] == {"easy": 2, "fair": 3, "hard": 6}

    trained_on = {question.images[0] for call in calls["grpo_step"].call_args_list for question in call.args[2]}
    held_out = {question.images[0] for question in calls["validate"].call_args.args[2]}
    seeds = {seed for call in calls["grpo_step"].call_args_list for seed in call.args[3]}
    assert len(trained_on) == 3 and not trained_on & held_out and len(seeds) == 44


# The plain policy and the fast one, against stock transformers

PIXELS = {"qwen": 112 * 112, "internvl": 4 * 56 * 56, "smolvlm": 5 * 128 * 128}  # enough for several tiles
PARTS = [
    [noise(120, 60), "Which caption?"],
    ["First image: ", noise(60, 150, 1), " Second image: ", noise(90, 90, 2), "Which image best matches it?"],
    ["A question with no image."],
]
COMPLETIONS = [
    [[40, 41, 2], [50], [60, 61, 62, 63, 64, 2], [40, 41, 2]],
    [[70, 71], [80, 81, 82, 2], [90]],
    [[99], [98, 2]],
]
ADVANTAGES = [[1.0, -0.5, 0.7, -1.2], [-1.0, 0.3, 0.7], [0.0, 0.0]]


def learner_for(folder, family, **changes):
    learner = Learner(Settings(model=folder, **changes), Processor(folder, PIXELS[family]), DEVICE)
    assert learner.is_fast != changes.get("plain", False)
    return learner


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["plain", "fast"])
def plain(request):
    return request.param


@pytest.fixture
def policy(tiny, family, plain):
    return learner_for(tiny(family), family, plain=plain).policy


def prompts_for(policy, all_parts=PARTS):
    return [policy.processor.prompt(parts) for parts in all_parts]


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in FAMILIES), ("smolvlm", {"model_type": "smolvlm"})]
)
def test_sampling_training_and_the_stock_forward_agree(tiny, kind, options, plain):
    policy, model = learner_for(tiny(kind, **options), kind, plain=plain).policy, stock_model(tiny(kind, **options))
    policy.model.model.rope_deltas = torch.tensor([[999]])  # left over from another batch; it must not matter
    prompts, limits = prompts_for(policy), [9, 1, 40, 4, 36, 2, 3, 3, 7]
    groups = rollout(policy, prompts, limits, group_size=3, seeds=[1, 2, 3])
    trained = policy.logp([p for p in prompts for _ in range(3)], [c.tokens for group in groups for c in group])
    for i, completion in enumerate(c for group in groups for c in group):
        assert (
            prompts[i // 3].ids.tolist() == stock_inputs(policy.processor.stock, PARTS[i // 3])["input_ids"][0].tolist()
        )
        assert completion.logp == approx(trained[i, : len(completion.tokens)].tolist(), abs=1e-4)
        stock = stock_logp(model, policy.processor.stock, PARTS[i // 3], completion.tokens)
        assert completion.logp == approx(stock.tolist(), abs=1e-4)
    assert max(len(c.tokens) for group in groups for c in group) > 32


@pytest.mark.parametrize(
    ("recompute", "budget", "skip_tied", "plain"),
    [
        ("off", 10_000, False, False),
        ("on", 10_000, True, False),
        ("off", 1, True, False),
        ("on", 70, False, False),
        ("on", 1000, False, True),
    ],
)
def test_the_gradient_is_that_of_the_stock_forward(tiny, family, monkeypatch, recompute, budget, skip_tied, plain):
    monkeypatch.setattr("cr3.fast.policy.LOGIT_CHUNK", 4)
    learner, model = (
        learner_for(tiny(family), family, recompute=recompute, token_budget=budget, plain=plain),
        stock_model(tiny(family)),
    )
    completions = [[*COMPLETIONS[0], list(range(100, 190))], *COMPLETIONS[1:]]  # long enough for its group to be split
    advantages, samples = [[*ADVANTAGES[0], 0.4], *ADVANTAGES[1:]], []
    for parts, prompt, group, values in zip(PARTS, prompts_for(learner.policy), completions, advantages, strict=True):
        for tokens, advantage in zip(group, values, strict=True):
            (-advantage * stock_logp(model, learner.policy.processor.stock, parts, tokens).mean() / 10).backward()
            if any(values) or not skip_tied:
                samples.append(Sample(prompt, tokens, 1 / (10 * len(tokens)), advantage))
    assert (len(pack(samples, budget)) > 2) == (budget < 100)
    found = {}
    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda *_: found.update(gradients(learner.policy.model)) or torch.ones(())
    )
    train.grpo_update(learner, Settings(model=""), samples, lr=0.0)
    assert_same_gradients(found, gradients(model))


@pytest.mark.parametrize("budget", [1, 10_000])
def test_one_pass_of_the_tower_serves_the_rollout_and_the_gradient(tiny, family, budget):
    learner, model = learner_for(tiny(family), family, token_budget=budget), stock_model(tiny(family))
    policy, tower, seen, found = learner.policy, learner.policy.tower, [], {}
    policy.tower = lambda pictures: seen.extend(picture.digest for picture in pictures) or tower(pictures)
    learner.optimizer.register_step_pre_hook(lambda *_: found.update(gradients(policy.model)))
    all_parts = [PARTS[0], PARTS[1], PARTS[1][::-1]]  # a tied group, then two that share their pictures
    prompts, samples = prompts_for(policy, all_parts), []
    expected = rollout(policy, prompts, 3)
    seen.clear()
    with learner.sampler(for_update=True):
        for [ours], [before] in zip(rollout(policy, prompts, 3), expected, strict=True):
            assert ours.tokens == before.tokens and ours.logp == approx(before.logp, abs=1e-4)
    for parts, prompt in zip(all_parts[1:], prompts[1:], strict=True):
        for tokens, advantage in zip(COMPLETIONS[1], ADVANTAGES[1], strict=True):
            (-advantage * stock_logp(model, policy.processor.stock, parts, tokens).sum()).backward()
            samples.append(Sample(prompt, tokens, 1.0, advantage))
    train.grpo_update(learner, Settings(model="", max_grad_norm=1e9), samples, lr=0.01)
    assert_same_gradients(found, gradients(model))
    assert len(seen) == len(set(seen)) >= 3  # a picture is an image, or a tile of one

    model.load_state_dict(policy.model.state_dict())  # no picture's features may outlive the weights that made them
    for parts, prompt in zip(all_parts, prompts, strict=True):
        stock = stock_logp(model, policy.processor.stock, parts, [40, 2])
        assert policy.logp([prompt], [[40, 2]])[0].tolist() == approx(stock.tolist(), abs=1e-4)


def test_sampling_and_training_share_a_temperature(tiny, plain):
    """So cold that completions begin alike, and share lanes of the fast policy's cache until they part."""
    policy = learner_for(tiny("qwen"), "qwen", plain=plain).policy
    [prompt] = prompts_for(policy)[:1]
    [group] = rollout(policy, [prompt], 6, group_size=12, seeds=[0], temperature=0.2)
    assert len({c.tokens[0] for c in group}) < len({tuple(c.tokens) for c in group})
    for completion in group:
        assert completion.logp == approx(policy.logp([prompt], [completion.tokens], 0.2)[0].tolist(), abs=5e-4)
    assert log_probs(torch.tensor([1.0, 4.0]).log(), temperature=2).exp().tolist() == approx([1 / 3, 2 / 3])


def test_greedy_rollouts_equal_generate_alone_and_in_a_batch(tiny, family, policy):
    model = stock_model(tiny(family))
    model.generation_config.eos_token_id = [2, stock_generate(model, policy.processor.stock, PARTS[0], 4)[-1]]
    policy.stops = set(model.generation_config.eos_token_id)  # so that one completion stops early
    expected = [stock_generate(model, policy.processor.stock, parts, 12) for parts in PARTS]
    assert [c.tokens for [c] in rollout(policy, prompts_for(policy), 12)] == expected
    assert [rollout(policy, [prompt], 12)[0][0].tokens for prompt in prompts_for(policy)] == expected
    assert len(expected[0]) <= 4 and max(map(len, expected)) == 12


@torch.no_grad()
def test_a_completion_sees_its_prompt_and_its_own_past_only(policy):
    first, other = prompts_for(policy, [PARTS[0], [noise(120, 60, 9), PARTS[0][1]]])
    before = policy.logp([first] * 3, [[40, 41, 42], [50, 51, 52], [60, 61, 62]])
    after = policy.logp([first] * 3, [[40, 41, 42], [50, 30, 52], [60, 61, 62]])
    assert ((before - after).abs() > 1e-4).tolist() == [[False] * 3, [False, True, True], [False] * 3]
    assert (before - policy.logp([other] * 3, [[40, 41, 42], [50, 51, 52], [60, 61, 62]])).abs().amax(1).min() > 1e-3


def test_the_tower_and_the_prompt_run_once_a_group_and_logits_come_in_chunks(tiny, family, monkeypatch):
    policy = learner_for(tiny(family), family).policy
    monkeypatch.setattr("cr3.fast.policy.LOGIT_CHUNK", 4)
    seen, tower = {"pictures": [], "decoder": [], "head": []}, policy.tower
    policy.tower = lambda pictures: seen["pictures"].append(len(pictures)) or tower(pictures)
    policy.model.get_decoder().norm.register_forward_hook(lambda _, x, y: seen["decoder"].append(y.shape[1]))
    policy.model.lm_head.register_forward_hook(lambda _, x, y: seen["head"].append(len(y)))
    one, mirror = prompts_for(policy, [PARTS[1], PARTS[1][::-1]])
    policy.logp([one] * 3 + [mirror] * 3, COMPLETIONS[1] * 2)
    pictures = len(parts_of(one, policy.model.config).pictures)
    assert seen == {"pictures": [pictures], "decoder": [len(one) + len(mirror) + 14], "head": [4, 4, 4, 2]}


def test_qwen_positions_worked_out_by_hand(tiny):
    picture = {"image_grid_thw": torch.tensor([[1, 4, 6]])}
    assert grid_positions(Processor(tiny("qwen")).config, [9, 9, *[3] * 6, 9, 9], [picture]).tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6],
    ]


# Sampling


def test_tokens_are_drawn_in_proportion_from_the_whole_vocabulary():
    uniform = torch.rand(5000, generator=torch.Generator().manual_seed(0))
    assert len(choose(torch.full((1, 100), -math.log(100)), uniform[None]).unique()) == 100
    tokens = choose(torch.tensor([[0, 0.2, 0, 0.8, 0]]).log(), torch.tensor([[0, 0.19, 0.21, 0.6, 0.99999]]))
    assert tokens.tolist() == [[1, 1, 3, 3, 3]]


def test_a_completion_ends_at_any_stop_token_and_keeps_it(tiny, plain, monkeypatch):
    policy = learner_for(tiny("qwen"), "qwen", plain=plain).policy
    assert policy.stops == {2, 3, 4}  # the end of a turn, and the placeholders of an image and of a video
    script = iter([[5, 9, 5, 5], [7, 6, 5, 5], [6, 6, 5, 5], [6, 6, 7, 5]])  # a line a step, a column a completion
    policy.stops = {7, 9}
    monkeypatch.setattr("rollout.choose", lambda logp, _: torch.tensor([next(script)] * len(logp), device=DEVICE))
    [group] = rollout(policy, prompts_for(policy)[:1], 4, group_size=4, seeds=[0])
    assert [c.tokens for c in group] == [[5, 7], [9], [5, 5, 5, 7], [5, 5, 5, 5]]
    assert [c.stopped for c in group] == [True, True, True, False]
    assert policy.text([607, 7]) == ""  # an id past the tokenizer's end, and a stop token


@pytest.mark.parametrize("seeds", [[1, 2, 3], None])
def test_the_rollout_is_the_naive_one_token_for_token(tiny, family, seeds):
    model, stops, group_size = stock_model(tiny(family)), {3, 4, *range(0, 608, 12)}, 3 if seeds else 1
    policies = [learner_for(tiny(family), family, plain=plain).policy for plain in (True, False)]
    naive = []
    for parts, seed in zip(PARTS, seeds or [None] * 3, strict=True):  # so cold that some begin alike, and share a lane
        naive += stock_samples(model, policies[0].processor.stock, parts, 20, stops, group_size, seed, temperature=0.5)
    for policy in policies:
        policy.stops = stops  # so that some stop early
        sampled = sum(rollout(policy, prompts_for(policy), 20, group_size, seeds, temperature=0.5), [])
        for ours, (tokens, logps) in zip(sampled, naive, strict=True):
            assert (ours.tokens, ours.stopped) == (tokens, tokens[-1] in stops) and ours.logp == approx(logps, abs=1e-3)
    assert len({len(tokens) for tokens, _ in naive}) > 2 or not seeds


def test_a_seed_fixes_a_prompts_samples_in_any_batch(policy):
    prompts = prompts_for(policy)
    together = [[c.tokens for c in group] for group in rollout(policy, prompts, 6, 3, seeds=[5, 6, 7])]
    assert [c.tokens for c in rollout(policy, prompts[1:2], 6, 3, seeds=[6])[0]] == together[1]
    assert [c.tokens for c in rollout(policy, prompts[1:2], 6, 3, seeds=[8])[0]] != together[1]
    assert len({tuple(tokens) for tokens in together[1]}) == 3


# The update


def test_a_second_update_is_measured_against_the_sampling_policy(tiny):
    learner = learner_for(tiny("qwen"), "qwen")
    samples = [Sample(p, [40, 41, 2], 1 / 3, advantage=1.0) for p in prompts_for(learner.policy)[:1]]
    once = train.grpo_update(learner, Settings(model=""), samples, lr=0.0)
    twice = train.grpo_update(learner, Settings(model="", updates_per_rollout=2), samples, lr=0.01)
    assert (once["loss"], once["clip_fraction"]) == approx((-1, 0)) and once["grad_norm"] > 0
    assert (twice["loss"], twice["clip_fraction"], twice["grad_norm"]) == approx((-1.2, 1, 0))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_step_changes_what_it_should_and_nothing_else(tiny, family, freeze):
    learner = learner_for(tiny(family), family, freeze_vision=freeze, recompute="on")
    before = {name: weight.clone() for name, weight in learner.policy.model.named_parameters()}
    prompt = prompts_for(learner.policy)[1]
    train.grpo_update(learner, Settings(model=""), [Sample(prompt, [40, 2], 0.5, advantage=1.0)], lr=0.01)
    changed = {
        name for name, weight in learner.policy.model.named_parameters() if not torch.equal(weight, before[name])
    }
    text = {name for name in before if any(part in name for part in ("language_model", "text_model", "lm_head"))}
    assert changed == text if freeze else changed > text and len(changed) > 0.9 * len(before)
    assert {features.grad_fn for features in learner.features.kept.values()} == ({None} if freeze else set())


@pytest.mark.parametrize("sign", [1, -1])
def test_reward_rises_under_grpo_and_falls_with_the_advantages_flipped(tiny, family, tmp_path, monkeypatch, sign):
    """The whole of train.py. The rule: say a word for a dark image, and anything else for a light one."""
    rows = []
    for n in range(16):
        noise(8, 8, n).point(lambda value, n=n: value // 16 + 230 * (n % 2)).save(tmp_path / f"{n}.png")
        rows.append({"images": [f"{n}.png"] * 4, "prompt": "Which?", "answer": ("dark", "light")[n % 2]})
    advantages = grpo.group_advantages
    monkeypatch.setattr(grpo, "group_advantages", lambda values: sign * advantages(values))
    monkeypatch.setattr(
        rewards, "accuracy_reward", lambda text, gold: 1.0 * (text.strip().isalpha() == (gold == "dark"))
    )
    flags = "--max-pixels 16384 --val-size 0"
    flags += " --lr 3e-3 --steps 30 --batch-size 4 --group-size 32 --max-new-tokens 1 --freeze-vision"
    steps = train_on(rows, tiny(family), tmp_path, flags)
    assert 0.3 < steps[0]["reward"] < 0.7  # ignoring the image earns 0.5
    assert sign * (mean(step["reward"] for step in steps[-8:]) - 0.5) > 0.3
