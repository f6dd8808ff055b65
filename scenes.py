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

from cr3 import outputs
from cr3.errors import UserError, reported

COLOURS = {"red": "#e01818", "green": "#10a020", "blue": "#1840e8"}
SHAPES = ("circle", "square", "triangle", "star", "diamond", "pentagon", "hexagon", "cross")
CORNERS = {"diamond": 4, "pentagon": 5, "hexagon": 6, "circle": 72}  # of the regular polygons
KINDS = ("swap-attributes", "swap-positions", "replace-word")  # how a negative differs
SIZE = 256

Scene = tuple[str, str, str, str]  # the left colour and shape, then the right ones
Point = tuple[float, float]


def caption(scene: Scene) -> str:
    """
    >>> caption(("red", "star", "blue", "circle"))
    'a red star to the left of a blue circle'
    """
    return "a {} {} to the left of a {} {}".format(*scene)


def all_scenes() -> list[Scene]:
    """Every scene of two different colours and two different shapes."""
    scenes = []
    for colour_1, colour_2 in itertools.permutations(COLOURS, 2):
        for shape_1, shape_2 in itertools.permutations(SHAPES, 2):
            scenes.append((colour_1, shape_1, colour_2, shape_2))
    return scenes


def negatives(scene: Scene, kind: str) -> list[Scene]:
    """The scenes that differ from this one in the given way."""
    colour_1, shape_1, colour_2, shape_2 = scene
    if kind == "swap-attributes":
        return [(colour_2, shape_1, colour_1, shape_2)]
    if kind == "swap-positions":
        return [(colour_2, shape_2, colour_1, shape_1)]
    new_left = []
    new_right = []
    for colour in COLOURS:
        if colour not in scene:
            new_left.append((colour, shape_1, colour_2, shape_2))
            new_right.append((colour_1, shape_1, colour, shape_2))
    return new_left + new_right


def outline(shape: str) -> list[Point]:
    """A polygon of radius about 1, with y pointing down."""
    if shape == "square":
        return [(-0.85, -0.85), (0.85, -0.85), (0.85, 0.85), (-0.85, 0.85)]
    if shape == "triangle":
        return [(0, -0.9), (1, 0.9), (-1, 0.9)]
    if shape == "cross":
        half = [(-0.4, -1), (0.4, -1), (0.4, -0.4), (1, -0.4), (1, 0.4), (0.4, 0.4)]
        opposite = [(-x, -y) for x, y in half]
        return [*half, *opposite]
    if shape == "star":
        return around([1.1, 0.45] * 5)  # a tip, then a notch
    return around([1.0] * CORNERS[shape])


def around(radii: list[float]) -> list[Point]:
    """Points at these distances from the centre, evenly spaced and clockwise from the top."""
    points = []
    for number, radius in enumerate(radii):
        angle = number * math.tau / len(radii)
        x = radius * math.sin(angle)
        y = -radius * math.cos(angle)
        points.append((x, y))
    return points


def draw(scene: Scene, rng: random.Random) -> Image.Image:
    colour_1, shape_1, colour_2, shape_2 = scene
    image = Image.new("RGB", (2 * SIZE, 2 * SIZE), "white")  # drawn at twice the size, for smooth edges
    draw_shape(image, colour_1, shape_1, 0.25, rng)
    draw_shape(image, colour_2, shape_2, 0.75, rng)
    return image.reduce(2)


def draw_shape(image: Image.Image, colour: str, shape: str, centre_x: float, rng: random.Random) -> None:
    """The centre and the radius are shares of the image's side."""
    centre_y = rng.uniform(0.48, 0.52)
    radius = rng.uniform(0.2, 0.22)
    points = []
    for dx, dy in outline(shape):
        x = centre_x + radius * dx
        y = centre_y + radius * dy
        points.append((x * image.width, y * image.height))
    ImageDraw.Draw(image).polygon(points, fill=COLOURS[colour])


def save_scene(scene: Scene, folder: Path, rng: random.Random) -> str:
    """Returns the image's path inside the folder."""
    name = f"images/{'-'.join(scene)}.png"
    draw(scene, rng).save(folder / name, compress_level=1)
    return name


def draw_triplets(folder: Path, count: int | None, seed: int) -> list[dict[str, str]]:
    """Save the images, and return the rows. The kinds of negative take turns."""
    rng = random.Random(seed)
    scenes = all_scenes()
    rng.shuffle(scenes)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    used: set[Scene] = set()
    rows: list[dict[str, str]] = []
    for scene in scenes:
        if len(rows) == count:
            break
        kind = KINDS[len(rows) % len(KINDS)]
        free = [other for other in negatives(scene, kind) if other not in used]
        if scene in used or not free:
            continue
        negative = rng.choice(free)
        used |= {scene, negative}
        row = {
            "id": f"{len(rows)}-{kind}",
            "image": save_scene(scene, folder, rng),
            "caption": caption(scene),
            "neg_image": save_scene(negative, folder, rng),
            "neg_caption": caption(negative),
        }
        rows.append(row)
    return rows


def write_scenes(folder: Path, count: int | None = None, seed: int = 0, test: int = 0) -> Path:
    """Draw `count` triplets, or as many as there are scenes for (about 140). Returns the triplet file.

    The first `test` of them go into test.jsonl instead.
    """
    with outputs.claim(folder, "scenes") as claimed, outputs.partial_for(folder / "scenes") as drawn:
        rows = draw_triplets(drawn, count, seed)
        if not 0 <= test < len(rows):
            raise UserError(f"there are {len(rows)} triplets: give a --test from 0 to {len(rows) - 1}")
        lines = [json.dumps(row) + "\n" for row in rows]
        (drawn / "triplets.jsonl").write_text("".join(lines[test:]), encoding="utf-8")
        if test:
            (drawn / "test.jsonl").write_text("".join(lines[:test]), encoding="utf-8")
        claimed.move_in(outputs.files_in(drawn))
        if not test:
            claimed.delete(["test.jsonl"])  # an older one could hold triplets that this call gives to training
    return folder / "triplets.jsonl"


@reported()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=outputs.user_path, help="where to write triplets.jsonl and images/")
    parser.add_argument("--count", type=int, help="triplets to draw (default: all, about 140)")
    parser.add_argument("--seed", type=int, default=0, help="which triplets (default: 0)")
    parser.add_argument("--test", type=int, default=0, help="triplets to set aside in test.jsonl (default: 0)")
    arguments = parser.parse_args()
    print(write_scenes(arguments.folder, arguments.count, arguments.seed, arguments.test))


if __name__ == "__main__":
    main()
