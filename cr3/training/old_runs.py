"""What a run that was begun with release 0.1 did otherwise. It goes on doing so, and so stays the run that it was."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cr3.data import dataset
from cr3.data.cells import clean_text
from cr3.data.columns import is_plain_question
from cr3.fast.policy import FastPolicy
from cr3.fsdp import say
from cr3.training import splitting
from cr3.training.settings import Settings
from policy import Policy
from tasks import ImageFile, Row, Triplet, shuffled


def is_old(settings: Settings) -> bool:
    return settings.begun_with == "0.1"


def as_it_was_begun(policy: Policy) -> None:
    """Weights were rounded to the nearest, and every added token was escaped."""
    for parameter in policy.parameters():
        vars(parameter).pop("near_the_grid", None)
    policy.processor.text_in_prompts = policy.processor.text_in_replies = policy.processor.added
    if isinstance(policy, FastPolicy):  # an image's placeholder was a token like any other, which only it can take
        policy.stops -= policy.processor.placeholders


def seeded_split(rows: Sequence[Row], digests: splitting.Digests, settings: Settings) -> tuple[list[Row], list[Row]]:
    """--seed chose the validation rows, and only images linked rows."""
    ordered = [rows[index] for index in shuffled(len(rows), f"{settings.seed}/split")]
    clusters = splitting.linked(ordered, lambda row: [digests[image] for image in row.images])
    return splitting.held_out(clusters, settings.val_size)


def as_the_run_began(rows: list[Row], digests: Mapping[ImageFile, str], saved: Mapping[str, Any]) -> list[Row]:
    """The warm-up drew on the file's answers. The first release also took markers as text and passed over "system"."""
    rows = dataset.with_choices(rows)
    plain_rows = [without_markers_and_system(row) for row in rows]
    if plain_rows == rows or dataset.fingerprint(plain_rows, digests) != saved.get("data_fingerprint"):
        return rows
    say('This run began without "system" texts and with <image> as plain text, and it continues so.')
    return plain_rows


def without_markers_and_system(row: Row) -> Row:
    """The row as the first release read it. To that release a marker was text, and "system" a column of no meaning."""
    if isinstance(row, Triplet) or not is_plain_question(row.columns):
        return row
    return replace(row, parts=(*row.images, clean_text("prompt", row.columns["prompt"])), system="")
