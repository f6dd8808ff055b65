"""The built-in triplets: drawings of two coloured shapes, side by side. They are not the paper's data.

    python scenes.py data/scenes          # writes data/scenes/triplets.jsonl and its images

No scene is used twice, so the scenes held out for validation are never trained on.
"""

import argparse
import itertools
import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": "#e01818", "green": "#10a020", "blue": "#1840e8"}
SHAPES = ("circle", "square", "triangle", "star", "diamond", "pentagon", "hexagon", "cross")
SIZE = 256

Scene = tuple[str, str, str, str]  # the left colour and shape, then the right ones


def caption(scene: Scene) -> str:
    """
    >>> caption(("red", "star", "blue", "circle"))
    'a red star to the left of a blue circle'
    """
    return "a {} {} to the left of a {} {}".format(*scene)


def negatives(scene: Scene, kind: str) -> list[Scene]:
    """The scenes that differ from this one in the given way."""
    colour_1, shape_1, colour_2, shape_2 = scene
    if kind == "swap-attributes":
        return [(colour_2, shape_1, colour_1, shape_2)]
    if kind == "swap-positions":
        return [(colour_2, shape_2, colour_1, shape_1)]
    others = [colour for colour in COLOURS if colour not in scene]
    return [(c, shape_1, colour_2, shape_2) for c in others] + [(colour_1, shape_1, c, shape_2) for c in others]


def outline(shape: str) -> list[tuple[float, float]]:
    """A polygon of radius about 1, with y pointing down."""
    if shape == "square":
        return [(-0.85, -0.85), (0.85, -0.85), (0.85, 0.85), (-0.85, 0.85)]
    if shape == "triangle":
        return [(0, -0.9), (1, 0.9), (-1, 0.9)]
    if shape == "star":
        radii = [1.1, 0.45] * 5
        return [(r * math.sin(i * math.pi / 5), -r * math.cos(i * math.pi / 5)) for i, r in enumerate(radii)]
    if shape == "cross":
        half = [(-0.4, -1), (0.4, -1), (0.4, -0.4), (1, -0.4), (1, 0.4), (0.4, 0.4)]
        return [*half, *((-x, -y) for x, y in half)]
    corners = {"diamond": 4, "pentagon": 5, "hexagon": 6, "circle": 72}[shape]
    return [(math.sin(i * math.tau / corners), -math.cos(i * math.tau / corners)) for i in range(corners)]


def draw(scene: Scene, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (2 * SIZE, 2 * SIZE), "white")  # drawn at twice the size, for smooth edges
    for colour, shape, centre in ((*scene[:2], 0.25), (*scene[2:], 0.75)):
        x, y, radius = centre, rng.uniform(0.48, 0.52), rng.uniform(0.2, 0.22)
        points = [((x + radius * dx) * 2 * SIZE, (y + radius * dy) * 2 * SIZE) for dx, dy in outline(shape)]
        ImageDraw.Draw(image).polygon(points, fill=COLOURS[colour])
    return image.reduce(2)


def write_scenes(folder: Path, count: int | None = None, seed: int = 0, test: int = 0) -> Path:
    """Draw `count` triplets, or as many as there are scenes for (about 140). Returns the triplet file.

    The first `test` of them go into test.jsonl instead.
    """
    rng = random.Random(seed)
    scenes = [
        (c[0], s[0], c[1], s[1]) for c in itertools.permutations(COLOURS, 2) for s in itertools.permutations(SHAPES, 2)
    ]
    rng.shuffle(scenes)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    used: set[Scene] = set()
    lines: list[str] = []
    for scene in scenes:
        kind = ("swap-attributes", "swap-positions", "replace-word")[len(lines) % 3]
        free = [other for other in negatives(scene, kind) if other not in used]
        if scene in used or not free or len(lines) == count:
            continue
        record = {"id": f"{len(lines)}-{kind}"}
        for prefix, member in (("", scene), ("neg_", rng.choice(free))):
            used.add(member)
            record[f"{prefix}image"], record[f"{prefix}caption"] = f"images/{'-'.join(member)}.png", caption(member)
            draw(member, rng).save(folder / record[f"{prefix}image"], compress_level=1)
        lines.append(json.dumps(record) + "\n")
    if not 0 <= test < len(lines):
        raise ValueError(f"there are {len(lines)} triplets: give a --test from 0 to {len(lines) - 1}")
    (folder / "test.jsonl").unlink(missing_ok=True)  # an older one could hold what is now trained on
    if test:
        (folder / "test.jsonl").write_text("".join(lines[:test]))
    (folder / "triplets.jsonl").write_text("".join(lines[test:]))
    return folder / "triplets.jsonl"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write triplets.jsonl and images/")
    parser.add_argument("--count", type=int, help="triplets to draw (default: all, about 140)")
    parser.add_argument("--seed", type=int, default=0, help="which triplets (default: 0)")
    parser.add_argument("--test", type=int, default=0, help="triplets to set aside in test.jsonl (default: 0)")
    arguments = parser.parse_args()
    try:
        print(write_scenes(arguments.folder, arguments.count, arguments.seed, arguments.test))
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
