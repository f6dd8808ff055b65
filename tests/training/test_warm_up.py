"""--format-warmup teaches the tags around the untrained model's own answers."""

import random
import signal
from dataclasses import replace

import pytest
import torch
from pytest import approx
from test_resume import signal_after

import tasks
import train
from cr3 import launch
from cr3.model.prompts import Processor
from cr3.training import warmup
from cr3.training.batches import Batch, Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from helpers import (
    assert_same_run,
    exit_codes,
    flags,
    history,
    policy_of,
    run_ranks,
    start_ranks,
    teach,
    train_with_random_reward,
    write_lines,
)
from oracle import DEVICE, noise, stock_logp, stock_model
from rollout import Completion, rollout

ROWS = [  # answers of unequal lengths, and in unequal numbers
    {"images": ["0.png"], "prompt": "Is it red, blue or a green star?", "choices": ["red", "blue", "green star"]},
    {"images": [], "prompt": "Yes or No?", "choices": ["Yes", "No"]},
]
ALONE = "--steps 0 --val-size 0 --batch-size 2 --dtype fp32"


@pytest.fixture
def data(tmp_path):
    noise(60, 60).save(tmp_path / "0.png")
    return write_lines(tmp_path / "q.jsonl", [row | {"answer": row["choices"][0]} for row in ROWS])


def stock_scores(folder, data, row, instruction, replies):
    """Each reply's log-prob under the stock forward."""
    processor = Processor(str(folder), 16384)
    parts = [*(data.parent / name for name in row["images"]), row["prompt"] + instruction]
    model = stock_model(folder)
    return torch.stack([stock_logp(model, processor.stock, parts, tokens).sum() for tokens in replies]).detach()


@pytest.mark.parametrize("more", ["", "--plain", "--lora-rank 2", "--beta 0.1 --freeze-vision"])
def test_a_later_step_still_weighs_replies_by_the_untrained_models_bare_answers(tiny, data, tmp_path, more):
    source, processor = tiny("qwen"), Processor(tiny("qwen"))
    for steps in (1, 2):  # the first step has the same rate in both
        train.main(flags(source, data, tmp_path / str(steps), f"{ALONE} {more} --lr 1e-2 --format-warmup {steps}"))

    expected = 0
    for row in ROWS:
        bare = [processor.tokenizer.encode(choice) for choice in row["choices"]]
        tagged = [processor.reply(tasks.tagged_reply(choice)) for choice in row["choices"]]
        beliefs = stock_scores(source, data, row, "", bare).softmax(0)
        assert beliefs.max() - beliefs.min() > 0.1
        logp = stock_scores(tmp_path / "1/model", data, row, tasks.THINK, tagged)
        expected -= beliefs @ logp / max(map(len, tagged)) / len(ROWS)
    assert history(tmp_path / "2")[1]["loss"] == approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("task", tasks.TASKS)
def test_with_mirror_the_favourite_answer_is_taken_out_and_no_label_is_read(tiny, data, task):
    noise(40, 80).save(data.parent / "1.png")
    triplet = tasks.Triplet("0", data.parent / "0.png", "a red star", data.parent / "1.png", "blue")
    questions = tasks.training_questions(triplet, task, 0, random.Random(0), mirror=True)
    settings = Settings(tiny("qwen"), format_warmup=1, mirror=True, max_pixels=16384)
    learner = Learner(settings, processor := Processor(tiny("qwen"), 16384), DEVICE)

    leads = []  # of the first choice over the second
    for question in questions:
        replies = map(processor.tokenizer.encode, question.choices)
        first, second = (stock_logp(stock_model(tiny("qwen")), processor.stock, question.parts, r) for r in replies)
        leads.append((first.sum() - second.sum()).item())
    expected = torch.tensor([(leads[one] - leads[other]) / 2 for one, other in [(0, 1), (1, 0), (2, 3), (3, 2)]])
    assert abs(leads[0] + leads[1]) > 0.1 and expected.abs().min() > 1e-3

    unlabelled = [replace(question, answer="", columns={}) for question in questions]
    weights = torch.tensor(
        [each.weight for each in warmup.samples(learner, unlabelled, None, True, random.Random(0), 5)]
    )
    assert (weights[0::2] / weights[1::2]).log().tolist() == approx(expected.tolist(), abs=1e-4)


def test_a_question_and_its_mirror_image_may_be_on_two_ranks(tiny, scene_file, tmp_path):
    for ranks in (1, 2):
        more = f"{ALONE} --mirror --format-warmup 2 --lr 1e-2"
        run_ranks(ranks, train.main, flags(tiny("qwen"), scene_file, tmp_path / str(ranks), more))
    one, two = ([line["grad_norm"] for line in history(tmp_path / name)] for name in "12")
    assert one == approx(two, rel=1e-4)


def taught_after_a_large_step(model, changes):
    """What an open question is taught, before the policy is spoilt and after."""
    with launch.ranks() as device:
        learner = Learner(Settings(model, format_warmup=2, **changes), Processor(model), device)
        questions = [tasks.Question(str(n), "task", (f"Why {n}?",), "") for n in range(4)]
        if learner.reference:
            learner.reference.stops = set(range(100))  # so that a random model's guesses end
        learner.policy.stops = set(range(100))

        def taught():
            return [each.tokens for each in warmup.samples(learner, questions, None, False, random.Random(0), 6)]

        def guessed():
            with learner.sampler() as policy:
                return rollout(policy, [policy.prompt(questions[0], "")], 6, seeds=[0])[0][0].tokens

        before, guess = taught(), guessed()
        teach(learner, questions, [["So"]] * 4, "", lr=0.1)
        assert before and taught() == before and guessed() != guess


@pytest.mark.parametrize(
    ("ranks", "changes"), [(1, {}), (2, {}), (1, {"lora_rank": 2}), (2, {"lora_rank": 2, "beta": 0.1})]
)
def test_a_question_without_options_is_taught_the_untrained_models_guesses(tiny, ranks, changes):
    run_ranks(ranks, taught_after_a_large_step, tiny("qwen"), changes)


def test_a_guess_is_the_answer_after_any_thought_and_none_if_the_thought_was_cut_off():
    ended = ["Two.\nThey are", "<think>One\nmore</think><answer>Two</answer>", "<think>Hm</think>\n\nTwo\n"]
    assert {warmup.short_answer(Completion(9, text=text)) for text in ended} == {"Two"}
    assert warmup.short_answer(Completion(9, text=" Two.", stopped=True)) == "Two"
    assert warmup.short_answer(Completion(9, text="<think>One\nmore")) == ""
    assert warmup.short_answer(Completion(9, text="There are two")) == "There are two"  # a rambler learns the tags too


@pytest.mark.parametrize(("text", "tokens"), [("Well,", warmup.GUESS_TOKENS), ("<think>Well,", 30)])
def test_only_a_guess_that_thinks_gets_a_whole_replys_tokens(tiny, text, tokens):
    policy = policy_of(tiny("qwen"))
    policy.stops, policy.text = set(), lambda _: text
    [pair] = warmup.guess(policy, [policy.processor.prompt(["Why?"])], [0], max_new_tokens=30)
    assert [len(each.tokens) for each in pair] == [tokens] * 2


def test_with_adapters_the_kl_reference_is_the_model_after_the_warm_up(tiny):
    settings, parts = Settings(tiny("qwen"), lora_rank=2, format_warmup=1, beta=0.1), ["Which?"]
    learner = Learner(settings, Processor(settings.model), DEVICE)
    batch = Batch([Sample(learner.policy.processor.prompt(parts), [40, 41, 2], 1.0)], DEVICE)

    def step():
        learner.logp(batch).sum().backward()
        learner.optimizer_step(0.01)
        return learner.logp(batch).detach()

    untrained = stock_logp(stock_model(settings.model), learner.policy.processor.stock, parts, [40, 41, 2])
    warmed = step()
    assert learner.reference_logp(batch)[0].tolist() == approx(untrained.tolist(), abs=1e-4)
    learner.end_warmup()
    trained = step()
    assert torch.equal(learner.reference_logp(batch), warmed) and torch.equal(learner.logp(batch), trained)
    assert min((warmed - untrained).abs().min(), (trained - warmed).abs().min()) > 0.01 and learner.reference is None


def test_adapters_a_warm_up_and_a_kl_term_resume_on_two_ranks_as_one_rank_runs(tiny, scene_file, tmp_path):
    more = "--lora-rank 2 --beta 0.1 --format-warmup 2 --steps 3 --val-size 0 --lr 1e-2 --dtype fp32 --resume"
    one, two = (flags(tiny("qwen"), scene_file, tmp_path / name, more) for name in "ab")
    run_ranks(1, train_with_random_reward, one)
    assert exit_codes(start_ranks(2, signal_after, 4, signal.SIGTERM, two)) == [130] * 2
    run_ranks(2, train_with_random_reward, two)
    first, second = ([line["kl"] for line in history(tmp_path / name)[2:]] for name in "ab")
    assert first[0] == approx(0, abs=1e-6) and min(first[1:]) > 1e-3 and second == approx(first, rel=1e-2, abs=1e-6)


def test_the_copy_that_it_asks_is_neither_saved_nor_kept(tiny):
    learner = Learner(Settings(tiny("qwen"), format_warmup=1), Processor(tiny("qwen")), DEVICE)
    assert learner.reference and not any("reference" in name for name in learner.state())
    learner.end_warmup()
    assert learner.reference is None


def test_a_model_that_opens_a_thought_is_asked_for_its_beliefs_without_one(tiny):
    learner = Learner(Settings(tiny("qwen"), format_warmup=1), processor := Processor(tiny("qwen")), DEVICE)
    questions = [tasks.Question("0", "task", ("Yes or No?",), "Yes", ("Yes", "No"))]
    before = warmup.beliefs(learner, questions)
    processor.first_words = processor.opening = "<think>"
    assert warmup.beliefs(learner, questions) == before and processor.opening == "<think>"


def test_two_ranks_that_are_stopped_in_the_middle_end_as_one_rank_does(tiny, data, tmp_path):
    rows = [row | {"answer": row["choices"][0]} for row in ROWS] + [{"images": [], "prompt": "Why?", "answer": "So"}]
    write_lines(data, rows)
    more = f"{ALONE} --batch-size 3 --format-warmup 3 --resume"
    one, two, stopped = (flags(tiny("qwen"), data, tmp_path / name, more) for name in "abc")
    run_ranks(1, train.main, one)
    run_ranks(2, train.main, two)
    assert exit_codes(start_ranks(2, signal_after, 1, signal.SIGTERM, stopped)) == [130] * 2
    run_ranks(2, train.main, stopped)
    assert_same_run(tmp_path / "b", tmp_path / "c")
    losses = [[line["loss"] for line in history(tmp_path / name)] for name in "ab"]
    assert losses[0] == approx(losses[1], rel=1e-4)
