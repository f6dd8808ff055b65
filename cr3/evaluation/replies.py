"""A benchmark's questions in batches: shared among the ranks, saved as they are answered, and skipped once saved."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from cr3 import fsdp
from cr3.data.records import read_object
from cr3.evaluation import out_folder
from cr3.evaluation.out_folder import Reply
from cr3.evaluation.scoring import Item
from cr3.own_reward import OwnReward
from cr3.reading.values import in_tags
from cr3.stored import evaluations
from tasks import Question

Ask = Callable[[Iterable[dict[str, Question]]], Iterable[tuple[str, Reply]]]  # batches, by key, to their replies


def collect(
    ask: Ask, items: Sequence[Item], args: argparse.Namespace, asked: Mapping[str, Any], is_resized: bool, title: str
) -> list[Reply]:
    """A reply for each item, on every rank. `title` is the progress bar's."""
    folder = args.out / "replies"
    questions = [item.question for item in items]
    keys = fsdp.on_first_rank(lambda: out_folder.keys(questions, asked, args.likelihood))
    known = fsdp.on_first_rank(lambda: out_folder.saved_replies(folder))
    if read_object(args.out / "evaluation.json").get("old_replies") and not is_resized:
        first_keys = dict(zip(keys, map(evaluations.first_key, questions), strict=True))
        known |= {key: known[first] for key, first in first_keys.items() if first in known}

    # Batches are made first and then shared out, so they are the same on any number of ranks.
    batches = [{keys[index]: questions[index] for index in batch} for batch in make_batches(items, args.batch_size)]
    unfinished = [batch for batch in batches if not batch.keys() <= known.keys()]
    mine = unfinished[fsdp.rank() :: fsdp.world_size()]

    new = {}
    for key, reply in ask(tqdm(mine, title, unit="batch", disable=fsdp.rank() > 0)):
        if key not in known:
            out_folder.save_reply(folder, fsdp.rank(), key, reply)
            new[key] = reply
    for share in fsdp.gather(new):
        known |= share
    return [known[key] for key in keys]


def judged(reward: OwnReward, items: Sequence[Item], replies: Sequence[Reply], think: bool) -> list[Item]:
    """The items, with the terms of their replies. The reward is called as in a validation: on each rank's share."""
    texts = [[reply.text if think else in_tags(reply.text)] for reply in fsdp.my_share(replies)]
    mine = reward(texts, [item.question for item in fsdp.my_share(items)])
    scores = [terms for share in fsdp.gather(mine, "the reward") for [terms] in share]
    scored = zip(items, replies, scores, strict=True)
    return [replace(item, rule="reward", golds=[reply.text], terms=terms) for item, reply, terms in scored]


def make_batches(items: Sequence[Item], batch_size: int) -> list[list[int]]:
    """The items' indices. Questions of about the same size go together, to save padding."""

    def size(index: int) -> tuple[int, int]:
        question = items[index].question
        return len(question.images), len(question.text) // 32

    order = sorted(range(len(items)), key=size)
    starts = range(0, len(order), batch_size)
    return [order[start : start + batch_size] for start in starts]
