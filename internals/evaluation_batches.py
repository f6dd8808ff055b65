"""A benchmark's questions in batches: shared among the ranks, saved as they are answered, and skipped once saved."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

import fsdp
from internals.evaluation_folder import key, save_replies, saved_replies
from scoring import Item
from tasks import Question

Ask = Callable[[list[Question]], list[str]]  # a batch of questions to their replies


def collect_replies(ask: Ask, items: Sequence[Item], batch_size: int, out: Path, title: str) -> list[str]:
    """A reply for each item, on every rank. `title` is the progress bar's."""
    folder = out / "replies"
    keys = [key(item) for item in items]
    known = fsdp.on_first_rank(lambda: known_replies(folder))

    # Batches are made first and then shared out, so they are the same on any number of ranks.
    unfinished = []
    for batch in make_batches(items, batch_size):
        if any(keys[index] not in known for index in batch):
            unfinished.append(batch)
    rank = fsdp.rank()
    my_batches = unfinished[rank :: fsdp.world_size()]

    my_replies: dict[str, str] = {}
    for batch in tqdm(my_batches, title, unit="batch", disable=rank > 0):
        replies = ask([items[index].question for index in batch])
        new = {}
        for index, reply in zip(batch, replies, strict=True):
            if keys[index] not in known:
                new[keys[index]] = reply
        save_replies(folder, rank, new)
        my_replies |= new

    for share in fsdp.gather(my_replies):
        known |= share
    return [known[question_key] for question_key in keys]


def known_replies(folder: Path) -> dict[str, str]:
    try:
        return saved_replies(folder)
    except (RecursionError, KeyError, TypeError):
        problem = "a line that is no saved reply, or whose JSON is nested too deep"
        raise ValueError(f"{folder} holds {problem}: remove that line, or choose another --out") from None


def make_batches(items: Sequence[Item], batch_size: int) -> list[list[int]]:
    """The items' indices. Questions of about the same size go together, to save padding."""

    def size(index: int) -> tuple[int, int]:
        question = items[index].question
        return len(question.images), len(question.text) // 32

    order = sorted(range(len(items)), key=size)
    starts = range(0, len(order), batch_size)
    return [order[start : start + batch_size] for start in starts]
