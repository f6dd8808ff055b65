"""The public functions of filter_data.py that take its parsed flags, and only pass on the values that are needed."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from internals.filtering.figure import save_figure
from internals.filtering.progress import Record
from internals.filtering.sampling import print_plan
from internals.filtering.saving import scores_name
from shards import Shard


def announce(order: Sequence[Shard], args: argparse.Namespace) -> None:
    print_plan(order, args.sample, args.seed, args.keep_downloads)


def scores_file(shard: Shard, args: argparse.Namespace) -> Path:
    name = scores_name(shard, args.text_model, args.image_model)
    return args.out / "scores" / name


def draw(scores: dict[str, list[float]], examples: dict[str, list[Record]], args: argparse.Namespace) -> None:
    """Both histograms with their thresholds, above example pairs."""
    thresholds = {"text": args.text_threshold, "image": args.image_threshold}
    save_figure(scores, thresholds, examples, args.out)
