"""What --format-warmup teaches: the tags, around the answers that the model gave before it. It sees no label.

If all answers weighed the same, the model would learn to be indifferent. If they came from the model as it is being
trained, it would learn from its own slips. Either way it would forget what it knows.
"""

import copy
import itertools
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from cr3 import fsdp
from cr3.errors import blame
from cr3.model.prompts import Processor, Prompt
from cr3.training.batches import Sample
from cr3.training.learner import Learner
from policy import Policy
from rewards import TAG
from rollout import Completion, rollout
from tasks import Question, tagged_reply

BRIEFLY = "Answer with a single word or number."
GUESS_TOKENS = 24  # room for the tags too


def samples(
    learner: Learner,
    questions: Sequence[Question],
    instruction: str | None,
    mirror: bool,
    rng: random.Random,
    max_new_tokens: int,
) -> list[Sample]:
    """For each of this rank's questions, a well-formed reply with each possible answer."""
    mine = fsdp.my_share(questions)
    seeds = fsdp.my_share([rng.getrandbits(62) for _ in questions])
    answers = possible_answers(learner, mine, seeds, max_new_tokens)

    taught = []
    for question, options, shares in zip(mine, answers, beliefs(learner, mine, mirror), strict=True):
        prompt = learner.policy.prompt(question, instruction)
        replies = [learner.policy.processor.reply(tagged_reply(answer)) for answer in options]
        length = max(map(len, replies), default=0)  # one for all, or a short answer would gain on a long one
        shares = shares or [0.5] * len(options)  # two guesses are a sample of the model's beliefs already
        for tokens, share in zip(replies, shares, strict=True):
            taught.append(Sample(prompt, tokens, weight=share / (len(questions) * length)))
    return taught


def beliefs(learner: Learner, questions: Sequence[Question], mirror: bool = False) -> list[list[float]]:
    """How likely the untrained model is to give each choice as a bare reply, if it gives one of them."""
    bare = without_thought(learner.policy.processor)
    asked: list[list[Sample]] = []
    for question in questions:
        prompt = prompt_of(bare, question, instruction="")
        asked.append([Sample(prompt, tokens, weight=0.0) for tokens in bare.openings(question.choices)])

    logp: dict[int, float] = {}  # by sample, since micro-batches have an order of their own
    for batch in learner.micro_batches(list(itertools.chain(*asked))):
        logp |= zip(map(id, batch.samples), learner.reference_logp(batch).sum(1).tolist(), strict=True)
    scores = [[logp[id(sample)] for sample in options] for options in asked]
    if mirror:
        scores = fsdp.over_all_ranks(without_favourite, scores)
    return [torch.tensor(each).softmax(0).tolist() for each in scores]


def without_favourite(logp: Tensor) -> Tensor:
    """[questions, 2] -> the same. --mirror asks a question both ways round: what an answer gets in both is a habit."""
    return torch.cat([both_ways - both_ways.mean(0) for both_ways in logp.split(2)])


def possible_answers(
    learner: Learner, questions: Sequence[Question], seeds: Sequence[int], max_new_tokens: int
) -> list[Sequence[str]]:
    """Each question's choices or, if it has none, the untrained model's two guesses."""
    open_ended = [not question.choices for question in questions]
    if not fsdp.total(sum(open_ended)):
        return [question.choices for question in questions]
    bare = without_thought(learner.policy.processor)
    prompts = [prompt_of(bare, question, BRIEFLY) for question in itertools.compress(questions, open_ended)]
    with learner.reference_sampler() as untrained:
        guesses = iter(guess(untrained, prompts, list(itertools.compress(seeds, open_ended)), max_new_tokens))
    return [question.choices or list(filter(None, map(short_answer, next(guesses)))) for question in questions]


def guess(
    policy: Policy, prompts: Sequence[Prompt], seeds: Sequence[int], max_new_tokens: int
) -> list[list[Completion]]:
    """Two for each prompt. Only a model that thinks unasked is given a whole reply's tokens."""
    guesses = rollout(policy, prompts, GUESS_TOKENS, 2, seeds)
    thinks = ["<think>" in each.text and not each.stopped for pair in guesses for each in pair]
    if not any(thinks):
        return guesses
    limits = [max(GUESS_TOKENS, max_new_tokens) if each else GUESS_TOKENS for each in thinks]
    return rollout(policy, prompts, limits, 2, seeds)


def without_thought(processor: Processor) -> Processor:
    """A copy whose prompts do not open one."""
    bare = copy.copy(processor)
    bare.start_replies(think=False)
    return bare


def prompt_of(processor: Processor, question: Question, instruction: str) -> Prompt:
    with blame(question.source):
        return processor.prompt(question.content(instruction))


def short_answer(guess: Completion) -> str:
    """The first line of its answer, or "" if its thought was cut off. A model may think first, or know the tags."""
    after_thought = guess.text.rpartition("</think>")[2]
    if "<think>" in after_thought:
        return ""
    answer = after_thought.rpartition("<answer>")[2].replace("</answer>", "\n")
    first_line = TAG.sub("", answer).lstrip().partition("\n")[0]
    return first_line.rstrip().removesuffix(".")
