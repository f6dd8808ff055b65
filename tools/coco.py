"""Natural triplets from COCO: two photos with like objects, each with one of its own captions.

    python tools/coco.py DIR --out data/coco

Both captions are true of a photo, so their wording cannot give the answer away. A photo is in just one of
triplets.jsonl, val.jsonl and test.jsonl. docs/data.md has the layouts that DIR may have.
"""

import argparse
import json
import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from coco_files import Photo, read_photos
from cr3 import outputs
from cr3.errors import UserError, reported
from cr3.evaluation.cells import tidy
from cr3.evaluation.files import sugarcrepe_files, sugarcrepe_rows
from cr3.outputs import user_path

CANDIDATES = 10  # the neighbours among which a held-out photo's partner is sought
CHUNK = 256  # photos whose similarities exist at one time

Pair = tuple[Photo, Photo]


def split(photos: Sequence[Photo], val: float, test: float, seed: int) -> dict[str, list[Photo]]:
    """By file name. A photo's side depends only on its name and the seed, so more photos move none."""
    sides: dict[str, list[Photo]] = {"triplets.jsonl": [], "val.jsonl": [], "test.jsonl": []}
    for photo in photos:
        draw = random.Random(f"{seed}/{photo.file.name}").random()
        if draw < test:
            sides["test.jsonl"].append(photo)
        elif draw < test + val:
            sides["val.jsonl"].append(photo)
        else:
            sides["triplets.jsonl"].append(photo)
    return sides


def profiles(photos: Sequence[Photo]) -> np.ndarray:
    """[photos, kinds], of length 1. A kind of object counts more the larger it is, and the fewer photos have it."""
    kinds = sorted({kind for photo in photos for kind in photo.areas})
    sizes = np.sqrt([[photo.areas.get(kind, 0) for kind in kinds] for photo in photos], dtype=np.float32)
    rarity = np.log1p(len(photos) / (sizes > 0).sum(0))
    vectors = (sizes * rarity).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def near_pairs(photos: Sequence[Photo], neighbours: int) -> list[Pair]:
    """Each photo with its nearest few that share a kind of object with it. Every pair once, the most alike first."""
    if len(photos) < 2:
        return []
    vectors = profiles(photos)
    count = min(neighbours, len(photos) - 1)
    found = {}
    for start in range(0, len(photos), CHUNK):
        for one, similarity in enumerate(vectors[start : start + CHUNK] @ vectors.T, start):
            similarity[one] = -1
            for other in np.argpartition(-similarity, count - 1)[:count].tolist():
                if similarity[other] > 0:
                    found[min(one, other), max(one, other)] = float(similarity[other])
    ordered = sorted(found, key=found.__getitem__, reverse=True)
    return [(photos[one], photos[other]) for one, other in ordered]


def separate_pairs(photos: Sequence[Photo]) -> list[Pair]:
    """No photo is in two of them, so they are the independent examples that an interval assumes."""
    used: set[Path] = set()
    pairs = []
    for one, other in near_pairs(photos, CANDIDATES):
        if used.isdisjoint([one.file, other.file]):
            used |= {one.file, other.file}
            pairs.append((one, other))
    return pairs


def triplet_rows(pairs: Sequence[Pair], seed: int, out: Path) -> Iterator[dict[str, str]]:
    """In a random order, so that evaluate.py --limit takes a fair sample."""
    rng = random.Random(seed)
    for pair in rng.sample(pairs, len(pairs)):
        one, other = rng.sample(pair, 2)
        captions = own_captions(one, other)
        neg_captions = own_captions(other, one)
        if captions and neg_captions:
            yield {
                "id": f"{one.file.stem}-{other.file.stem}",
                "image": path_from(out, one.file),
                "caption": rng.choice(captions),
                "neg_image": path_from(out, other.file),
                "neg_caption": rng.choice(neg_captions),
            }


def own_captions(photo: Photo, other: Photo) -> list[str]:
    """Those that the other photo was not given too."""

    def words(caption: str) -> str:
        return tidy(caption).casefold().rstrip(". ")

    shared = set(map(words, other.captions))
    return [caption for caption in photo.captions if words(caption) not in shared]


def path_from(folder: Path, file: Path) -> str:
    return Path(os.path.relpath(file.parent.resolve() / file.name, folder.resolve())).as_posix()


def held_out_sugarcrepe(source: Path, photos: Sequence[Photo], out: Path) -> dict[str, str]:
    """If the source has SugarCrepe's files: their rows on these photos, by file name."""
    by_name = {photo.file.name: path_from(out / "sugarcrepe", photo.file) for photo in photos}
    files = {}
    for file in sugarcrepe_files(source / "sugarcrepe"):
        kept = {}
        for key, row in sugarcrepe_rows(file).items():
            if row["filename"] in by_name:
                kept[key] = row | {"filename": by_name[row["filename"]]}
        if kept:
            files[f"sugarcrepe/{file.name}"] = json.dumps(kept, indent=1) + "\n"
    return files


def make_files(args: argparse.Namespace) -> dict[str, str]:
    """Each file's name in --out, and its text."""
    sides = split(read_photos(args.folder), args.val, args.test, args.seed)
    files = {}
    for name, photos in sides.items():
        pairs = near_pairs(photos, args.neighbours) if name == "triplets.jsonl" else separate_pairs(photos)
        rows = list(triplet_rows(pairs, args.seed, args.out))
        if name == "val.jsonl":
            rows = rows[: args.val_pairs]
        print(f"{name}: {len(rows)} triplets, from {len(photos)} photos")
        if rows:
            files[name] = "".join(json.dumps(row) + "\n" for row in rows)
    if not files:
        raise UserError(f"no two photos of {args.folder} have a kind of object in common: give more photos")
    return files | held_out_sugarcrepe(args.folder, sides["test.jsonl"], args.out)


def write_files(files: dict[str, str], out: Path) -> None:
    with outputs.claim(out, "coco") as folder:
        folder.check([*files, "triplets.jsonl", "val.jsonl", "test.jsonl"])
        folder.delete(folder.listing())  # all of an earlier split, whose test photos may now be trained on
        for name, text in files.items():
            (out / name).parent.mkdir(exist_ok=True)
            folder.write(name, text)


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=user_path, metavar="DIR", help="COCO's photos and annotations")
    add("--out", type=user_path, default=Path("data/coco"), help="the folder for the triplets (default: data/coco)")
    add("--val", type=float, default=0.1, help="the share of the photos for validation (default: 0.1)")
    add("--test", type=float, default=0.25, help="and for testing (default: 0.25)")
    add(
        "--neighbours", type=int, default=3, help="partners of each training photo, for the filter to sift (default: 3)"
    )
    add("--val-pairs", type=int, metavar="N", help="the most validation pairs, which bounds its time (default: all)")
    add("--seed", type=int, default=0, help="for the split and the captions (default: 0)")
    args = parser.parse_args(argv)
    if not (args.val >= 0 and args.test >= 0 and args.val + args.test <= 1 and args.neighbours >= 1):
        parser.error("--val and --test are shares that sum to at most 1, and --neighbours is at least 1")
    if args.val_pairs is not None and args.val_pairs < 1:
        parser.error("--val-pairs is at least 1: for no validation, give --val 0")
    write_files(make_files(args), args.out)
    print(f"The triplets are in {args.out}")


if __name__ == "__main__":
    main()
