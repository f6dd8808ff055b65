"""tools/coco.py."""

from collections import Counter

import pytest

import coco
from cr3.data.dataset import read_data
from cr3.evaluation import benchmarks
from helpers import lines, write_lines
from oracle import noise

KINDS = ["dog", "bus", "pizza"]
FILES = ("triplets.jsonl", "val.jsonl", "test.jsonl")


def photo(n):
    """Every photo has a person, one other kind, and one caption that all have."""
    boxes = [("person", [0, 0, 0.25, 0.25]), (KINDS[n % 3], [0.25, 0, 1, 0.5 + n / 128])]
    objects = [{"name": name, "box": box} for name, box in boxes]
    return {"file": f"{n}.jpg", "captions": [f"Photo {n}.", "A person" + "." * (n % 2)], "objects": objects}


def write_images(folder):
    folder.mkdir(parents=True)
    for n in range(60):
        noise(16, 8, n).save(folder / f"{n}.jpg")


@pytest.fixture
def listed(tmp_path):
    write_images(tmp_path / "listed/images")
    write_lines(tmp_path / "listed/photos.jsonl", map(photo, range(61)))  # the last one's file is missing
    return tmp_path / "listed"


def made(source, out, *flags):
    coco.main([str(source), "--out", str(out), "--val=0.2", *flags])
    return {name: read_data(out / name)[0] for name in FILES}


def test_pairs_are_alike_have_their_own_captions_and_share_no_photo_across_files(listed, tmp_path):
    sides = made(listed, tmp_path / "out")
    uses = {name: Counter(int(image.stem) for row in rows for image in row.images) for name, rows in sides.items()}
    assert sum(map(len, uses.values())) == len(set().union(*uses.values())) > 50
    assert set(uses["val.jsonl"].values()) == set(uses["test.jsonl"].values()) == {1}
    for row in sum(sides.values(), []):
        assert (row.caption, row.neg_caption) == (f"Photo {row.image.stem}.", f"Photo {row.neg_image.stem}.")
    assert all(int(row.image.stem) % 3 == int(row.neg_image.stem) % 3 for row in sides["triplets.jsonl"])


def test_cocos_own_files_give_the_same_triplets(listed, tmp_path):
    write_images(tmp_path / "own/val2017")
    (tmp_path / "own/annotations").mkdir()
    names = ["person", *KINDS]
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 128} for n in range(60)]
    captions = [{"image_id": n, "caption": f"{text} \n"} for n in range(60) for text in photo(n)["captions"]]
    boxes = []
    for n in range(60):
        for thing in photo(n)["objects"]:
            left, top, right, bottom = thing["box"]
            bbox = [640 * left, 128 * top, 640 * (right - left), 128 * (bottom - top)]
            boxes.append({"image_id": n, "category_id": names.index(thing["name"]) + 1, "bbox": bbox})
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    write_lines(tmp_path / "own/annotations/captions_val2017.json", [{"images": images, "annotations": captions}])
    instances = {"images": images, "annotations": boxes, "categories": categories}
    write_lines(tmp_path / "own/annotations/instances_val2017.json", [instances])
    (tmp_path / "own/annotations/captions_train2017.json").write_text("not read: its photos are not here")

    one, other = (made(source, tmp_path / f"out-{source.name}") for source in (listed, tmp_path / "own"))
    for name in FILES:
        assert [(row.id, row.caption) for row in one[name]] == [(row.id, row.caption) for row in other[name]]


def test_a_new_split_replaces_the_old_one_whole_and_nothing_else(listed, tmp_path):
    made(listed, tmp_path / "out")
    coco.main([str(listed), "--out", str(tmp_path / "out"), "--test=0"])
    assert not (tmp_path / "out/test.jsonl").exists()
    before = lines(tmp_path / "out/triplets.jsonl")
    (tmp_path / "out/test.jsonl").write_text("mine")
    with pytest.raises(SystemExit, match="test.jsonl was not written by this command"):
        made(listed, tmp_path / "out")
    assert (tmp_path / "out/test.jsonl").read_text() == "mine" and lines(tmp_path / "out/triplets.jsonl") == before


@pytest.mark.parametrize(
    ("row", "message"),
    [({"file": "1.jpg", "captions": []}, "missing 'objects'"), (photo(1) | {"captions": "A dog"}, "captions should")],
)
def test_a_bad_row_is_named(listed, tmp_path, row, message):
    write_lines(listed / "photos.jsonl", [photo(0), row])
    with pytest.raises(SystemExit, match=f"photos.jsonl:2: {message}"):
        made(listed, tmp_path / "out")
    with pytest.raises(SystemExit, match="cocodataset.org"):
        made(tmp_path / "nowhere", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_held_out_sugarcrepe_rows_show_no_photo_that_is_trained_on(real_data, tmp_path):
    coco.main([str(real_data / "coco"), "--out", str(tmp_path)])
    rows = lines(tmp_path / "triplets.jsonl") + lines(tmp_path / "val.jsonl")
    seen = {row[key].rpartition("/")[2] for row in rows for key in ("image", "neg_image")}
    items = benchmarks.load("sugarcrepe", tmp_path)
    assert len(items) > 400 and not seen & {item.question.images[0].name for item in items}
    assert len(seen) > 450
