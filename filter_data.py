"""Keep the triplets whose two captions (SBERT) and two images (DINOv2) are alike: section 3.2 of the paper.

    python filter_data.py                                    # the paper's job, into data/triplets.jsonl
    torchrun --nproc-per-node 8 filter_data.py --source my/shards --out my/filtered

Scores are kept in OUT/scores, so the same command resumes, and a new threshold computes only what is missing.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cr3.data.records import Record
from cr3.errors import reported
from cr3.filtering import kept, progress, sampling, turns
from cr3.filtering.decoding import score_in_batches
from cr3.filtering.encoders import encoder
from cr3.filtering.figure import save_figure
from cr3.filtering.ranks import RANK
from cr3.filtering.saving import claim_out, scores_name
from cr3.filtering.shards import Shard, TripletOrError, find_shards
from cr3.outputs import user_path
from tasks import Triplet

if TYPE_CHECKING:  # --help does not wait for torch
    from torch import Tensor

# The paper's thresholds, and so the defaults of --text-threshold and --image-threshold.
TEXT_THRESHOLD = 0.7
IMAGE_THRESHOLD = 0.75


def text_scores(name: str, triplets: Sequence[Triplet]) -> list[float]:
    """Textual filtering: the cosine similarity of each triplet's two captions, by SBERT."""
    if not triplets:
        return []
    sbert = encoder("text", name)
    captions = []
    for triplet in triplets:
        captions += [triplet.caption, triplet.neg_caption]
    vectors = sbert.encode(captions, batch_size=64, normalize_embeddings=True)  # [2n, D]
    positive = vectors[0::2]
    negative = vectors[1::2]
    cosine = (positive * negative).sum(1)  # [n]
    return cosine.clip(-1, 1).tolist()


def image_scores(name: str, triplets: Sequence[Triplet], batch_size: int) -> Iterator[float | str]:
    """Visual filtering: the cosine similarity of each triplet's two images, by DINOv2, or why it has none."""
    if not triplets:
        return
    import torch

    processor, dino = encoder("image", name)

    @torch.inference_mode()
    def similarities(pairs: list["Tensor"]) -> list[float]:
        pixels = torch.cat(pairs).to(dino.device)  # [2n, 3, H, W]
        vectors = dino(pixels).pooler_output  # [2n, D]: the class token
        positive = vectors[0::2]
        negative = vectors[1::2]
        cosine = torch.cosine_similarity(positive, negative)  # [n]
        return cosine.clamp(-1, 1).tolist()

    yield from score_in_batches(similarities, processor, triplets, batch_size)


def outcome(record: Record, args: argparse.Namespace) -> str | None:
    """The rule: a triplet is kept if both scores reach their thresholds. None while its record needs more work."""
    text_score = record.get("text_score", 1)  # a missing score drops nothing
    if text_score < args.text_threshold:
        return "dropped by text"
    if "error" in record:
        return "unreadable"
    if "image_score" not in record:
        return None
    if record["image_score"] < args.image_threshold:
        return "dropped by image"
    if not progress.has_images(record, args.out):
        return None
    return "kept"


def filter_shard(
    entries: list[TripletOrError], records: list[Record], wanted: list[int], folder: str, args: argparse.Namespace
) -> None:
    """Complete the wanted records. Text goes first, so that the images of a pair that it drops are never decoded."""
    rule = partial(outcome, args=args)
    score_text = partial(text_scores, args.text_model)

    def score_images(triplets: Sequence[Triplet]) -> Iterator[float | str]:
        return image_scores(args.image_model, triplets, args.batch_size)

    triplets = progress.add_captions(records, entries, wanted)
    progress.add_text_scores(records, triplets, score_text)
    progress.add_image_scores(records, triplets, score_images, rule)
    progress.add_images(records, triplets, rule, args.out, folder)


def filter_all(shards: Sequence[Shard], args: argparse.Namespace) -> Iterator[tuple[Shard, int]]:
    """Filter one shard after another, until the sample is full. Yields each with its share of the sample."""
    return turns.take_turns(
        shards,
        size=args.sample,
        seed=args.seed,
        out=args.out,
        scores_file=partial(scores_file, args=args),
        rule=partial(outcome, args=args),
        filter_shard=partial(filter_shard, args=args),
    )


def summarise(used: Sequence[tuple[Shard, int]], args: argparse.Namespace) -> None:
    """Write triplets.jsonl, in the source's order, with filter.json and filter.png, and print the counts."""
    sample = sampling.read_sample(used, args.seed, partial(scores_file, args=args))
    summary = kept.tally(sample, partial(outcome, args=args))
    kept.save(summary, args.out, settings=vars(args))
    thresholds = {"text": args.text_threshold, "image": args.image_threshold}
    save_figure(summary.scores, thresholds, summary.examples, args.out)
    kept.show(summary, args.out)


def scores_file(shard: Shard, args: argparse.Namespace) -> Path:
    name = scores_name(shard, args.text_model, args.image_model)
    return args.out / "scores" / name


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(name: str, default: Any, help: str) -> None:
        kind = user_path if isinstance(default, Path) else type(default)
        parser.add_argument(name, type=kind, default=default, help=f"{help} (default: {default})")

    add("--source", "TripletCLIP/TripletCLIP-High-Quality", "hub data set, tar, folder of shards, JSON or JSONL")
    add("--out", Path("data"), "folder for triplets.jsonl, images/, scores/ and filter.png")
    add("--sample", 185_000, "triplets to read")
    add("--seed", 0, "which ones")
    add("--text-threshold", TEXT_THRESHOLD, "the least cosine similarity of the captions")
    add("--image-threshold", IMAGE_THRESHOLD, "the least cosine similarity of the images")
    add("--text-model", "sentence-transformers/all-mpnet-base-v2", "the paper does not say which SBERT")
    add("--image-model", "facebook/dinov2-base", "nor which DINOv2")
    add("--batch-size", 16, "pairs of images at a time")
    parser.add_argument("--images", type=user_path, help="what a list's image paths start from (default: its folder)")
    parser.add_argument("--keep-downloads", action="store_true", help="leave shards in the hub's cache (default: off)")
    args = parser.parse_args(argv)

    sizes_ok = min(args.sample, args.batch_size) >= 1
    text_ok = -1 <= args.text_threshold <= 1
    image_ok = -1 <= args.image_threshold <= 1
    if not (sizes_ok and text_ok and image_ok):
        parser.error("--sample and --batch-size must be at least 1, and thresholds between -1 and 1")
    return args


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    shards = find_shards(args.source, args.images, args.keep_downloads)
    order = sampling.random_order(shards, args.seed)
    with claim_out(args.out, args.source, shards):
        if RANK == 0:
            sampling.print_plan(order, args.sample, args.seed, args.keep_downloads)
        used = list(filter_all(order, args))
        if RANK == 0:
            summarise(sampling.source_order(used, shards), args)


if __name__ == "__main__":
    main()
