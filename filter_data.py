"""Keep the triplets whose two captions (SBERT) and two images (DINOv2) are alike: section 3.2 of the paper.

    python filter_data.py                                    # the paper's job, into data/triplets.jsonl
    torchrun --nproc-per-node 8 filter_data.py --source my/shards --out my/filtered

Scores are kept in OUT/scores, so the same command resumes, and a new threshold computes only what is missing.
"""

import argparse
import itertools
import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from cr3.data.images import load_image
from cr3.data.records import Record, read_json
from cr3.errors import UserError, first_line, reported
from cr3.filtering import saving
from cr3.filtering.figure import EXAMPLES, save_figure
from cr3.filtering.shards import NO_SHARD, Shard, TripletOrError, find_shards
from cr3.outputs import user_path
from tasks import Triplet

if TYPE_CHECKING:  # --help does not wait for torch
    from torch import Tensor

OUTCOMES = ("dropped by text", "dropped by image", "unreadable", "kept")


def text_scores(name: str, triplets: Sequence[Triplet]) -> list[float]:
    """Textual filtering: the cosine similarity of each triplet's two captions, by SBERT."""
    if not triplets:
        return []
    sbert = encoder("text", name)
    captions = []
    for triplet in triplets:
        captions += [triplet.caption, triplet.neg_caption]
    vectors = sbert.encode(captions, batch_size=64, normalize_embeddings=True)  # [2n, D]
    cosine = (vectors[0::2] * vectors[1::2]).sum(1)  # [n]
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
        cosine = torch.cosine_similarity(vectors[0::2], vectors[1::2])  # [n]
        return cosine.clamp(-1, 1).tolist()

    decode = partial(decode_pair, processor)
    with ThreadPool(8) as pool:  # decodes the next batch while DINOv2 works on this one
        ahead = pool.map_async(decode, triplets[:batch_size])
        for end in range(batch_size, len(triplets) + batch_size, batch_size):
            batch = ahead.get()
            ahead = pool.map_async(decode, triplets[end : end + batch_size])
            pairs = [pair for pair in batch if not isinstance(pair, str)]
            scores = similarities(pairs) if pairs else []
            for pair in batch:
                yield pair if isinstance(pair, str) else scores.pop(0)


def outcome(record: Record, args: argparse.Namespace) -> str | None:
    """The rule: a triplet is kept if both scores reach their thresholds. None while its record needs more work."""
    if record.get("text_score", 1) < args.text_threshold:  # a missing score drops nothing
        return "dropped by text"
    if "error" in record:
        return "unreadable"
    if "image_score" not in record:
        return None
    if record["image_score"] < args.image_threshold:
        return "dropped by image"
    return "kept" if saving.has_images(record, args.out) else None


def complete(records: dict[int, Record], entries: list[TripletOrError], folder: str, args: argparse.Namespace) -> None:
    """Add what each record lacks. Text goes first, so that the images of a pair that it drops are never decoded."""
    triplets = {}
    for index, record in records.items():
        entry = entries[index]
        if isinstance(entry, Triplet):
            triplets[index] = entry
            record.update(id=entry.id, caption=entry.caption, neg_caption=entry.neg_caption)
        else:
            record["error"] = entry

    def having(wanted: str | None) -> list[int]:
        return [index for index in triplets if outcome(records[index], args) == wanted]

    todo = [index for index in triplets if "text_score" not in records[index]]
    texts = text_scores(args.text_model, [triplets[index] for index in todo])
    for index, text_score in zip(todo, texts, strict=True):
        records[index]["text_score"] = text_score

    todo = [index for index in having(None) if "image_score" not in records[index]]
    images = image_scores(args.image_model, [triplets[index] for index in todo], args.batch_size)
    for index, score in zip(todo, images, strict=True):
        records[index]["error" if isinstance(score, str) else "image_score"] = score

    to_draw = having("dropped by image")[:EXAMPLES]  # in filter.png
    for index in having(None) + to_draw:
        records[index] |= saving.copy_images(triplets[index], args.out, f"{folder}/{index}")


def filter_sample(shards: Sequence[Shard], scratch: Path, args: argparse.Namespace) -> list[Record]:
    """The sample's records, in the source's order. It is whole shards in a random order, and a part of one more.

    In each turn, every rank takes one shard. One that has all of its scores stays closed, and is not downloaded.
    """
    from cr3 import fsdp

    rank = fsdp.rank()
    order = random.Random(args.seed).sample(shards, len(shards))
    order += [NO_SHARD] * (-len(order) % fsdp.world_size())  # the last turn may have too few
    mine = order[rank :: fsdp.world_size()]
    files = [saving.scores_file(args.out, shard, args.text_model, args.image_model) for shard in mine]

    @lru_cache(2)
    def unpack(turn: int) -> AsyncResult[list[TripletOrError]]:
        return pool.apply_async(mine[turn].read, [scratch / f"{rank}-{turn}"])

    sample = []
    left = args.sample
    total = args.sample if shards[0].size else None  # a local source may be far smaller than the sample
    with ThreadPool(1) as pool, tqdm(total=total, unit=" triplets", disable=rank > 0) as bar:
        for turn, (shard, file) in enumerate(zip(mine, files, strict=True)):
            records = read_json(file)["records"] if file.exists() else [{} for _ in unpack(turn).get()]
            counts = fsdp.gather(len(records))
            quota = max(0, left - sum(counts[:rank]))
            taken = min(left, sum(counts))
            left -= taken
            if left and turn + 1 < len(mine) and not files[turn + 1].exists():
                unpack(turn + 1)  # which downloads while this shard is scored

            shuffled = random.Random(f"{args.seed}/{shard.name}").sample(range(len(records)), len(records))
            wanted = {index: records[index] for index in sorted(shuffled[:quota])}
            if any(outcome(record, args) is None for record in wanted.values()):
                complete(wanted, unpack(turn).get(), f"images/{file.stem}", args)
                saving.save_scores(file, shard, records)
            sample += [(shard.place_of(index), record) for index, record in wanted.items()]
            shutil.rmtree(scratch / f"{rank}-{turn}", ignore_errors=True)
            bar.update(taken)
            if not left:
                break
    return [record for _, record in sorted(itertools.chain(*fsdp.gather(sample)))]


def summarise(sample: Sequence[Record], args: argparse.Namespace) -> None:
    """Write triplets.jsonl, filter.json and filter.png, and print the counts."""
    by_outcome: dict[str, list[Record]] = {name: [] for name in OUTCOMES}
    for record in sample:
        by_outcome[outcome(record, args) or "unreadable"].append(record)
    counts = {"read": len(sample)} | {name: len(records) for name, records in by_outcome.items()}
    errors = [record.get("error", "") for record in by_outcome["unreadable"]]
    if len(errors) == len(sample):
        raise UserError(f"no triplet of {args.source} can be read. {errors[0] if errors else 'It is empty'}")
    saving.save_result(args.out, by_outcome["kept"], {"settings": vars(args), "counts": counts, "unreadable": errors})
    save_figure(by_outcome, args.text_threshold, args.image_threshold, args.out)

    for error in errors[:5]:
        print(f"skipped {error}")
    for name, count in counts.items():
        print(f"{name:17}{count:9,}")
    print(f"In {args.out}: triplets.jsonl, filter.png, and in filter.json what was skipped and why")
    if not counts["kept"]:
        print("warning: nothing was kept. Look at the histograms, and lower --text-threshold or --image-threshold")


@cache
def encoder(kind: str, name: str) -> Any:
    """SBERT for "text", else DINOv2's processor and model. A run that has all of its scores loads neither."""
    import transformers

    from cr3.launch import choose_device

    transformers.logging.disable_progress_bar()
    device = str(choose_device())
    try:
        if kind == "text":
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(name, device=device)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return processor, transformers.AutoModel.from_pretrained(name).to(device)
    except Exception as error:  # the hub client's errors have no common base
        advice = f"check the name and the network ({first_line(error)})"
        raise UserError(f"cannot load --{kind}-model {name}: {advice}") from error


def decode_pair(processor: Any, triplet: Triplet) -> "Tensor | str":
    """Both images as pixels [2, 3, H, W], or why they cannot be used."""
    try:
        image, neg_image = map(load_image, triplet.images)
    except UserError as error:
        return f"{triplet.source}: {error}"
    if image == neg_image:
        return f"{triplet.source}: the two images are equal"
    inputs = processor(images=[image, neg_image], return_tensors="pt")
    return inputs["pixel_values"]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(name: str, default: Any, help: str) -> None:
        kind = user_path if isinstance(default, Path) else type(default)
        parser.add_argument(name, type=kind, default=default, help=f"{help} (default: {default})")

    add("--source", "TripletCLIP/TripletCLIP-High-Quality", "hub data set, tar, folder of shards, JSON or JSONL")
    add("--out", Path("data"), "folder for triplets.jsonl, images/, scores/ and filter.png")
    add("--sample", 185_000, "triplets to read")
    add("--seed", 0, "which ones")
    add("--text-threshold", 0.7, "the least cosine similarity of the captions")
    add("--image-threshold", 0.75, "the least cosine similarity of the images")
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
    from cr3 import fsdp, launch

    with ExitStack() as held, launch.ranks():  # rank 0 holds the folder until all ranks have ended
        scratch = fsdp.on_first_rank(lambda: held.enter_context(saving.claim(args.out, args.source, shards)))
        fsdp.say(f"Sampling up to {args.sample:,} triplets from {len(shards)} shard(s) with seed {args.seed}")
        if size := sum(shard.size for shard in shards) / len(shards):
            fsdp.say(f"Download: about {size / 1e6:,.0f} MB a shard, until the sample is full")
        sample = filter_sample(shards, scratch, args)
        fsdp.on_first_rank(lambda: summarise(sample, args))


if __name__ == "__main__":
    main()
