"""Data files as people have them."""

import json
import random
import re

import numpy as np
import pytest
from PIL import Image

import scenes
import tasks
from cr3.data.dataset import read_data
from cr3.data.images import load_image
from cr3.training import splitting
from helpers import lines, write_lines
from oracle import noise

CAPTIONS = ["ein Hund über {0}", "猫\u2028が犬の上", "الكلب", "a </answer> b"]


@pytest.fixture
def records(tmp_path):
    (tmp_path / "my pics").mkdir()
    for n in range(4):
        noise(8, 8, n).save(tmp_path / f"my pics/é {n}.png")
    return [
        {
            "id": str(n),
            "image": f"my pics/é {n}.png",
            "caption": CAPTIONS[n],
            "neg_image": f"my pics/é {n + 1}.png",
            "neg_caption": CAPTIONS[n + 1],
        }
        for n in (0, 2)
    ]


def jsonl(records, end="\n"):
    return end.join(json.dumps(record, ensure_ascii=False) for record in records)


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: jsonl(rows).encode("utf-8-sig"),
        lambda rows: jsonl(rows).encode("utf-16"),
        lambda rows: ("\r\n" + jsonl(rows, "\r\n \r\n") + "\r\n\r\n").encode(),
        lambda rows: json.dumps(rows, indent=2).encode(),
        lambda rows: jsonl([row | {"id": int(row["id"]), "extra": [1], "prompt": 2} for row in rows]).encode(),
        lambda rows: jsonl(rows).replace("pics/", "pics\\\\").encode(),
    ],
)
def test_ordinary_files_read_as_clean_ones(records, tmp_path, save):
    (tmp_path / "saved.jsonl").write_bytes(save(records))
    rows, _ = read_data(tmp_path / "saved.jsonl")
    expected = [(r["id"], tmp_path / r["image"], r["caption"], r["neg_caption"]) for r in records]
    assert [(row.id, row.image, row.caption, row.neg_caption) for row in rows] == expected


def test_numbers_as_answers(tmp_path):
    rows, _ = read_data(
        write_lines(tmp_path / "q.jsonl", [{"images": [], "prompt": "?", "answer": a} for a in (0, 2.5, False)])
    )
    assert [row.answer for row in rows] == ["0", "2.5", "False"]


@pytest.mark.parametrize(
    ("mode", "ending"),
    [
        ("L", "png"),
        ("P", "gif"),
        ("RGBA", "png"),
        ("CMYK", "tiff"),
        ("RGB", "webp"),
        ("I;16", "png"),
        ("I;16B", "tiff"),
    ],
)
def test_image_modes(tmp_path, mode, ending):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    wide = (grey.astype(np.uint16) * 257).astype(">u2" if mode == "I;16B" else "<u2")
    image = Image.frombytes(mode, (16, 16), wide.tobytes()) if "16" in mode else Image.fromarray(grey).convert(mode)
    image.save(tmp_path / f"image.{ending}", lossless=True)
    assert np.array_equal(load_image(tmp_path / f"image.{ending}"), np.stack([grey] * 3, -1))


def test_transparency_goes_on_white_and_photos_stand_upright(tmp_path):
    for mode, options in (("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})):
        Image.new(mode, (2, 2)).save(tmp_path / "clear.png", **options)
        assert load_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(8, 4).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert load_image(tmp_path / "turned.png").tobytes() == noise(8, 4).tobytes()


def test_all_problems_are_listed_by_file_and_line(records, tmp_path):
    noise(200, 200).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    noise(1000, 4).save(tmp_path / "thin.png")
    Image.new("1", (20000, 20000)).save(tmp_path / "huge.png")
    cases = {
        "gone.png does not exist": {"image": "gone.png"},
        "cut.jpg cannot be used .*truncated": {"neg_image": "cut.jpg"},
        "1000x4 is past": {"image": "thin.png"},
        "huge.png cannot be used .*pixels": {"image": "huge.png"},
        "missing caption": {"caption": None},
        "missing neg_caption": {"neg_caption": " "},
        "captions are equal": {"caption": "A  cat", "neg_caption": "a cat"},
        "images are equal": {"neg_image": records[0]["image"]},
        "shorten it to 50,000": {"caption": "x" * 10**6},
    }
    question = {"images": [], "prompt": "?", "answer": "A"}
    rows = [records[0] | change for change in cases.values()] + [records[1], question]
    (tmp_path / "bad.jsonl").write_text(jsonl(rows) + '\n{"image": \n3\n')
    with pytest.raises(ValueError, match="12 problem") as error:
        read_data(tmp_path / "bad.jsonl")
    for line, message in [
        *enumerate(cases, 1),
        (11, "in a file of triplets"),
        (12, "not valid JSON"),
        (13, "JSON object"),
    ]:
        assert re.search(f"bad.jsonl:{line}: .*{message}", str(error.value))
    (tmp_path / "empty.jsonl").write_text("\n")
    with pytest.raises(ValueError, match="empty.jsonl is empty"):
        read_data(tmp_path / "empty.jsonl")


@pytest.mark.parametrize("seed", range(30))
def test_a_split_loses_no_row_and_shares_no_image(seed):
    rng = random.Random(seed)
    count = rng.choice([1, 2, 5, 60])
    rows = [tasks.Triplet(str(n), b"a%d" % n, "a", b"b%d" % n, "b") for n in range(count)]
    digests = {image: str(rng.randrange(rng.choice([2, 8]) * count)) for row in rows for image in row.images}
    train, val = splitting.split(rows, digests, rng.choice([3, 1000]))
    assert train and sorted(train + val, key=lambda row: int(row.id)) == rows and (val or count < 60)
    assert not {digests[i] for row in train for i in row.images} & {digests[i] for row in val for i in row.images}


@pytest.mark.parametrize("seed", range(20))
def test_neither_a_shared_image_nor_many_tasks_hold_out_over_twice_val_size(seed):
    rng = random.Random(seed)
    names = range(rng.choice([1, 5, 40]))
    images = [b"poster"] * rng.randrange(25, 49) + [b"%d" % n for n in range(55)]
    rows = [tasks.Question("", str(rng.choice(names)), (image, f"{n}?"), "") for n, image in enumerate(images)]
    train, val = splitting.split(rows, {image: f"{seed}{image}" for image in images}, 10)
    assert 10 <= len(val) <= 20 and {row.task for row in val} <= {row.task for row in train}


def test_copies_of_an_image_are_found_by_content(records, tmp_path):
    noise(8, 8, 0).save(tmp_path / "copy.bmp")
    rows, digests = read_data(write_lines(tmp_path / "t.jsonl", [records[0], records[1] | {"image": "copy.bmp"}]))
    assert splitting.split(rows, digests, 1)[1] == []
    assert len(splitting.split(*read_data(write_lines(tmp_path / "t.jsonl", records)), 1)[1]) == 1


def test_test_scenes_are_set_aside_from_the_rest(tmp_path):
    whole, rest = (lines(scenes.write_scenes(tmp_path / str(test), 9, test=test)) for test in (0, 3))
    assert lines(tmp_path / "3/test.jsonl") + rest == whole and len(rest) == 6
    with pytest.raises(ValueError, match="from 0 to 8"):
        scenes.write_scenes(tmp_path, 9, test=9)
    assert not scenes.write_scenes(tmp_path / "3", 9).with_name("test.jsonl").exists()


def test_scenes_are_seeded_never_repeat_and_show_their_captions(tmp_path):
    records = lines(scenes.write_scenes(tmp_path / "a"))
    assert records == lines(scenes.write_scenes(tmp_path / "b")) != lines(scenes.write_scenes(tmp_path / "c", seed=1))
    assert len({record[key] for record in records for key in ("caption", "neg_caption")}) == 2 * len(records) > 120
    for record in records:
        one, other = record["caption"].split(), record["neg_caption"].split()
        changed = sum(a != b for a, b in zip(one, other, strict=True))
        assert changed == {"swap-attributes": 2, "swap-positions": 4, "replace-word": 1}[record["id"].split("-", 1)[1]]
        image = load_image(tmp_path / "a" / record["image"])
        seen = ["#{:02x}{:02x}{:02x}".format(*image.getpixel((x, 128))) for x in (64, 192)]
        assert seen == [scenes.COLOURS[word] for word in one if word in scenes.COLOURS]
