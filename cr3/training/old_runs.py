"""What a run that was begun with release 0.1 did otherwise. It goes on doing so, and so stays the run that it was."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cr3.data import dataset
from cr3.data.cells import clean_text
from cr3.data.columns import is_plain_question
from cr3.fast.policy import FastPolicy
from cr3.fsdp import say
from cr3.training.settings import Settings
from policy import Policy
from tasks import ImageFile, Row, Triplet


def is_old(settings: Settings) -> bool:
    return settings.begun_with == "0.1"


def keep_sampling_placeholders(policy: Policy) -> None:
    """An image's placeholder was a token like any other, which only the fast policy can take."""
    if isinstance(policy, FastPolicy):
        policy.stops -= policy.processor.placeholders


def as_the_run_began(rows: list[Row], digests: Mapping[ImageFile, str], saved: Mapping[str, Any]) -> list[Row]:
    """A run that took markers as text and passed over "system", as the first release did, must go on doing so."""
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
