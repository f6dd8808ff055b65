"""Keep the triplets whose two captions (SBERT) and two images (DINOv2) are alike: section 3.2 of the paper.

    python filter_data.py                                    # the paper's job, into data/triplets.jsonl
    torchrun --nproc-per-node 8 filter_data.py --source my/shards --out my/filtered

Scores are kept in OUT/scores, so the same command resumes, and a new threshold computes only what is missing.
"""

import argparse
import functools
import hashlib
import json
import os
import random
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from shards import Entry, Shard, find_shards, first_line
from tasks import Triplet, load_image

FORMAT_VERSION = 1
OUTCOMES = ("dropped by text", "dropped by image", "unreadable", "kept")
EXAMPLES = 2  # pairs of each outcome in the picture
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
Record = dict[str, Any]  # what is known of a sample: id, captions, text_score, image_score, image files or error


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(name: str, default: Any, help: str) -> None:
        parser.add_argument(name, type=type(default), default=default, help=f"{help} (default: {default})")

    add("--source", "TripletCLIP/TripletCLIP-High-Quality", "hub data set, tar, folder of shards, JSON or JSONL")
    add("--out", Path("data"), "folder for triplets.jsonl, images/, scores/ and filter.png")
    add("--sample", 185_000, "triplets to read")
    add("--seed", 0, "which ones")
    add("--text-threshold", 0.7, "the least cosine similarity of the captions")
    add("--image-threshold", 0.75, "the least cosine similarity of the images")
    add("--text-model", "sentence-transformers/all-mpnet-base-v2", "the paper does not say which SBERT")
    add("--image-model", "facebook/dinov2-base", "nor which DINOv2")
    add("--batch-size", 16, "pairs of images at a time")
    parser.add_argument("--images", type=Path, help="what a list's image paths start from (default: its own folder)")
    parser.add_argument("--keep-downloads", action="store_true", help="leave shards in the hub's cache (default: off)")
    args = parser.parse_args(argv)
    if min(args.sample, args.batch_size) < 1 or not all(
        -1 <= t <= 1 for t in (args.text_threshold, args.image_threshold)
    ):
        parser.error("--sample and --batch-size must be at least 1, and thresholds between -1 and 1")
    return args


@functools.cache
def encoder(kind: str, name: str) -> Any:
    """Loaded at first use: a run that has all of its scores needs no model."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        if kind == "text":
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(name, device=device)
        return transformers.AutoImageProcessor.from_pretrained(name), transformers.AutoModel.from_pretrained(name).to(
            device
        )
    except Exception as error:  # the hub client's errors have no common base
        raise ValueError(
            f"cannot load --{kind}-model {name}: check the name and the network ({first_line(error)})"
        ) from error


def text_scores(name: str, triplets: Sequence[Triplet]) -> list[float]:
    if not triplets:
        return []
    captions = [caption for triplet in triplets for caption in (triplet.caption, triplet.neg_caption)]
    vectors = encoder("text", name).encode(captions, batch_size=64, normalize_embeddings=True)
    return (vectors[0::2] * vectors[1::2]).sum(1).clip(-1, 1).tolist()


def image_scores(name: str, triplets: Sequence[Triplet], batch_size: int) -> Iterator[float | str]:
    """Each triplet's image similarity, or why it has none. Threads decode a batch ahead of the model."""
    if not triplets:
        return
    import torch

    processor, model = encoder("image", name)

    def decode(triplet: Triplet) -> Any:
        try:
            images = [load_image(image) for image in triplet.images]
            if images[0].size == images[1].size and images[0].tobytes() == images[1].tobytes():
                raise ValueError("the two images are equal")
            return processor(images=images, return_tensors="pt")["pixel_values"]
        except Exception as error:  # each of Pillow's decoders has its own errors
            return f"{triplet.source}: {error}"

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        ahead = pool.map(decode, triplets[:batch_size])
        for start in range(batch_size, len(triplets) + batch_size, batch_size):
            batch, ahead = list(ahead), pool.map(decode, triplets[start : start + batch_size])
            scores: Iterator[float] = iter(())
            if pixels := [pair for pair in batch if not isinstance(pair, str)]:
                with torch.inference_mode():
                    vectors = model(torch.cat(pixels).to(model.device)).pooler_output  # the class token
                    scores = iter(torch.cosine_similarity(vectors[0::2], vectors[1::2]).clamp(-1, 1).tolist())
            yield from (pair if isinstance(pair, str) else next(scores) for pair in batch)


def outcome(record: Record, args: argparse.Namespace) -> str | None:
    """One of OUTCOMES, or None while that needs more work."""
    if record.get("text_score", 1) < args.text_threshold:
        return "dropped by text"
    if "error" in record:
        return "unreadable"
    if "image_score" not in record:
        return None
    if record["image_score"] < args.image_threshold:
        return "dropped by image"
    return (
        "kept" if "image" in record and all((args.out / record[k]).exists() for k in ("image", "neg_image")) else None
    )


def scores_file(shard: Shard, args: argparse.Namespace) -> Path:
    identity = json.dumps([shard.name, shard.version, args.text_model, args.image_model])
    return args.out / "scores" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def write(file: Path, text: str) -> None:
    file.with_suffix(".partial").write_text(text, "utf-8")
    file.with_suffix(".partial").replace(file)


def filter_shard(
    entries: list[Entry], records: list[Record], wanted: list[int], folder: str, args: argparse.Namespace
) -> None:
    """Complete the wanted records. Text goes first, so that the images of a pair that it drops are never decoded."""
    rows = {i: row for i in wanted if isinstance(row := entries[i], Triplet)}
    for i in wanted:
        records[i] |= (
            {k: getattr(rows[i], k) for k in ("id", "caption", "neg_caption")} if i in rows else {"error": entries[i]}
        )
    todo = [i for i in rows if "text_score" not in records[i]]
    for i, similarity in zip(todo, text_scores(args.text_model, [rows[i] for i in todo]), strict=True):
        records[i]["text_score"] = similarity
    todo = [i for i in rows if outcome(records[i], args) is None and "image_score" not in records[i]]
    for i, score in zip(todo, image_scores(args.image_model, [rows[i] for i in todo], args.batch_size), strict=True):
        records[i]["error" if isinstance(score, str) else "image_score"] = score
    dropped = [i for i in rows if outcome(records[i], args) == "dropped by image"]
    for i in [i for i in rows if outcome(records[i], args) is None] + dropped[:EXAMPLES]:  # the last for the picture
        (args.out / folder).mkdir(parents=True, exist_ok=True)
        for key in ("image", "neg_image"):
            with Image.open(getattr(rows[i], key)) as image:
                records[i][key] = f"{folder}/{i}-{key}.{(image.format or 'img').lower()}"
            shutil.copyfile(getattr(rows[i], key), args.out / records[i][key])


@functools.cache
def store() -> Any:
    """torchrun's key-value store. A process group would add threads that can abort a rank as it exits."""
    import torch.distributed as dist

    return next(dist.rendezvous("env://", timeout=timedelta(hours=6)))[0]  # as long as one shard may take


def gather(name: str, value: int) -> list[int]:
    """Every rank's value. What a failed attempt left under a name is still true after torchrun restarts it."""
    if RANKS == 1:
        return [value]
    store().set(f"{name}/{RANK}", str(value))
    return [int(store().get(f"{name}/{rank}")) for rank in range(RANKS)]


def sample_of(shard: Shard, count: int, quota: int, seed: int) -> list[int]:
    return sorted(random.Random(f"{seed}/{shard.name}").sample(range(count), count)[: max(0, quota)])


def filter_all(shards: Sequence[Shard], args: argparse.Namespace) -> Iterator[tuple[Shard, int]]:
    """Work through the shards, one a rank at a time, until the sample is full. Yields each with its share of it."""
    left, scratch = args.sample, args.out / "scores" / f"scratch-{RANK}"
    with tqdm(total=args.sample if shards[0].size else None, unit=" triplets", disable=RANK > 0) as bar:
        for start in range(0, len(shards), RANKS):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            turn, entries = shards[start : start + RANKS], None
            records: list[Record] = []
            if len(turn) > RANK:
                file = scores_file(turn[RANK], args)
                entries = None if file.exists() else turn[RANK].open(scratch)
                records = json.loads(file.read_bytes())["records"] if entries is None else [{} for _ in entries]
            counts = gather(f"counts/{RANKS}/{start}", len(records))
            quotas = [max(0, min(count, left - sum(counts[:rank]))) for rank, count in enumerate(counts)]
            if quotas[RANK]:
                wanted = sample_of(turn[RANK], len(records), quotas[RANK], args.seed)
                if any(outcome(records[i], args) is None for i in wanted):
                    filter_shard(entries or turn[RANK].open(scratch), records, wanted, f"images/{file.stem}", args)
                    write(
                        file,
                        json.dumps({"format_version": FORMAT_VERSION, "shard": turn[RANK].name, "records": records}),
                    )
            shutil.rmtree(scratch)
            yield from ((shard, quota) for shard, quota in zip(turn, quotas, strict=False) if quota)
            bar.update(sum(quotas))
            if (left := left - sum(quotas)) == 0:
                break
    gather(f"finished/{RANKS}", 0)  # every rank's scores are on the disk


def summarise(used: Sequence[tuple[Shard, int]], args: argparse.Namespace) -> None:
    """Write triplets.jsonl, in the source's order, with filter.json and filter.png, and print the counts."""
    counts, kept, errors = Counter(dict.fromkeys(("read", *OUTCOMES), 0)), [], []
    scores: dict[str, list[float]] = {"text": [], "image": []}
    examples: dict[str, list[Record]] = {name: [] for name in ("kept", "dropped by image", "dropped by text")}
    for number, (shard, quota) in enumerate(used):
        records = json.loads(scores_file(shard, args).read_bytes())["records"]
        for i in sample_of(shard, len(records), quota, args.seed):
            record, result = records[i], outcome(records[i], args) or "unreadable"
            counts.update(["read", result])
            for kind in ("text", "image")[: 1 if result == "dropped by text" else 2]:
                scores[kind] += [record[f"{kind}_score"]] if f"{kind}_score" in record else []
            if result == "unreadable":
                errors.append(record.get("error", ""))
            elif len(examples[result]) < EXAMPLES and (result == "dropped by text" or "image" in record):
                examples[result].append(record)
            if result == "kept":
                kept.append(
                    (
                        (number * (shard.stride == 1), shard.first + i * shard.stride),
                        json.dumps(record, ensure_ascii=False),
                    )
                )
    write(args.out / "triplets.jsonl", "".join(line + "\n" for _, line in sorted(kept)))
    summary = {"format_version": FORMAT_VERSION, "settings": vars(args), "counts": counts, "unreadable": errors}
    write(args.out / "filter.json", json.dumps(summary, indent=2, default=str) + "\n")
    draw(scores, examples, args)
    print(
        "".join(f"skipped {error}\n" for error in errors[:5])
        + "\n".join(f"{name:17}{n:9,}" for name, n in counts.items())
    )
    print(f"In {args.out}: triplets.jsonl, filter.png, and in filter.json what was skipped and why")
    if not kept:
        print("warning: nothing was kept. Look at the histograms, and lower --text-threshold or --image-threshold")


def draw(scores: dict[str, list[float]], examples: dict[str, list[Record]], args: argparse.Namespace) -> None:
    """Both histograms with their thresholds, above example pairs."""
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(12, 8), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(2, 5))
    for axes, (kind, values) in zip(top.subplots(1, 2), scores.items(), strict=True):
        threshold = getattr(args, f"{kind}_threshold")
        axes.hist(values, bins=50, range=(min([0, *values]), 1))
        axes.axvline(threshold, color="crimson", label=f"threshold {threshold}")
        axes.set(title=f"{kind} similarity of {len(values):,} pairs")
        axes.legend()
    for column, (name, records) in zip(bottom.subplots(EXAMPLES, 3).T, examples.items(), strict=True):
        for axes in column:
            axes.set_axis_off()
        for axes, record in zip(column, records, strict=False):
            pair = Image.new("RGB", (520, 256), "white" if name != "dropped by text" else "#eeeeee")
            for x, key in ((0, "image"), (264, "neg_image")) if name != "dropped by text" else ():
                pair.paste(load_image(args.out / record[key]).resize((256, 256)), (x, 0))
            axes.imshow(pair)
            if name == "dropped by text":
                axes.text(260, 128, "images not decoded", ha="center", color="grey")
            found = ", ".join(f"{kind} {record[f'{kind}_score']:.2f}" for kind in scores if f"{kind}_score" in record)
            axes.set_title(f"{name} ({found})", fontsize=10)
            captions = [textwrap.fill(textwrap.shorten(record[k], 110), 60) for k in ("caption", "neg_caption")]
            axes.text(0, 264, "\n".join(captions), va="top", fontsize=8, parse_math=False)
    figure.savefig(args.out / "filter.png", dpi=100)


def announce(order: Sequence[Shard], args: argparse.Namespace) -> None:
    print(f"Sampling up to {args.sample:,} triplets from {len(order)} shard(s) with seed {args.seed}:")
    print("whole shards in a random order, then a random part of one more.", flush=True)
    if total := sum(shard.size for shard in order) / 1e9:
        likely = sum(shard.size for shard in order[: -(-args.sample // 1840)]) / 1e9
        fate = "kept" if args.keep_downloads else "deleted once it is filtered"
        print(f"Download: about {likely:.1f} GB of {total:.1f} GB, if a shard holds 1,840 triplets. Each is {fate}.")
        sys.stdout.flush()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    target = args.out / "triplets.jsonl"
    try:
        shards = find_shards(args.source, args.images, args.keep_downloads)
        from_list = shards[0].name.startswith(target.name)
        if from_list and Path(args.source).resolve() in (target.resolve(), args.out.resolve()):
            raise ValueError(f"{target} is both the source and the result: choose another --out")
        if target.exists() and not (args.out / "scores").exists():
            raise ValueError(f"{target} was not made by this script, and would be replaced: choose another --out")
        order = random.Random(args.seed).sample(shards, len(shards))
        if RANK == 0:
            announce(order, args)
        used = sorted(filter_all(order, args), key=lambda pair: shards.index(pair[0]))
        if RANK == 0:
            summarise(used, args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: run the same command to continue")


if __name__ == "__main__":
    main()
