"""filter_data.py, with the real (small) SBERT and DINOv2 models."""

import hashlib
import http.server
import io
import json
import os
import shutil
import sys
import tarfile
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx

import filter_data
from commands import run_filter
from cr3.data.dataset import read_data
from cr3.filtering import shards
from helpers import command, lines, mmvp_triplets, torchrun, write_lines

TEXT, IMAGE = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
MODELS = ["--text-model", TEXT, "--image-model", IMAGE]


@pytest.fixture(scope="module")
def samples(scene_file):
    """Twelve samples: every fourth has unlike captions, and the one after it unlike images."""
    found = {}
    for n, row in enumerate(read_data(scene_file)[0][:12]):
        Image.effect_mandelbrot((90, 60), (-2, -1, 1, 1), 20 + n).save(other := io.BytesIO(), "JPEG")
        found[f"{n:03}"] = {
            "image": row.image.read_bytes(),
            "neg_image": other.getvalue() if n % 4 == 1 else row.neg_image.read_bytes(),
            "caption": row.caption.encode(),
            "neg_caption": b"Quarterly taxes are due on Monday." if n % 4 == 0 else row.neg_caption.encode(),
        }
    return found


def write_tar(file, samples):
    file.parent.mkdir(exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for member in shards.MEMBERS:  # a sample's members are not next to each other
            for key, sample in samples.items():
                if member in sample:
                    (info := tarfile.TarInfo(f"{key}.{member}")).size = len(sample[member])
                    archive.addfile(info, io.BytesIO(sample[member]))
    return file


@pytest.fixture
def tars(samples, tmp_path):
    for n in range(3):
        write_tar(tmp_path / f"tars/shard-{n * 5}.tar", dict(list(samples.items())[4 * n : 4 * n + 4]))
    return tmp_path / "tars"


def run(source, out, more=""):
    filter_data.main([*MODELS, "--source", str(source), "--out", str(out), *more.split()])
    return json.loads((out / "filter.json").read_text())["counts"]


def kept(out):
    return [
        (row.caption, row.image.read_bytes(), row.neg_image.read_bytes())
        for row in read_data(out / "triplets.jsonl")[0]
    ]


def test_every_kind_of_source_gives_the_same_result(samples, tars, tmp_path, monkeypatch):
    listing, records = {}, []
    for n, (key, sample) in enumerate(samples.items()):
        (folder := tmp_path / f"unpacked/{n // 4 * 5}").mkdir(parents=True, exist_ok=True)
        for member, data in sample.items():
            (folder / f"{key}.{member}").write_bytes(data)
        listing[key] = {
            "shard": folder.name,
            "pos cap": sample["caption"].decode(),
            "neg cap": sample["neg_caption"].decode(),
        }
        records.append({m: sample[m].decode() if "caption" in m else f"{folder}/{key}.{m}" for m in sample})
    (tmp_path / "authors.json").write_text(json.dumps(listing))
    write_lines(tmp_path / "ours.jsonl", records)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", 5)
    expected = [
        (s["caption"].decode(), s["image"], s["neg_image"]) for n, s in enumerate(samples.values()) if n % 4 > 1
    ]
    for source in ("tars", "unpacked", "authors.json", "ours.jsonl"):
        counts = run(
            tmp_path / source, out := tmp_path / f"from-{source}", f"--images {tmp_path}/unpacked --image-threshold 0.6"
        )
        assert counts == {"read": 12, "dropped by text": 3, "dropped by image": 3, "unreadable": 0, "kept": 6}
        assert kept(out) == expected and Image.open(out / "filter.png").size == (1200, 800)


def test_bad_samples_are_counted_and_member_names_stay_inside(samples, tmp_path):
    good, unlike = samples["002"], samples["000"]
    bad = {
        "../../../escaped": good,
        f"{tmp_path}/absolute": good,
        "cut": good | {"image": good["image"][:300]},
        "latin": good | {"caption": b"caf\xe9"},
        "same": good | {"neg_image": good["image"]},
        "half": {"image": good["image"]},
        "never-decoded": unlike | {"image": b"not an image"},
    }
    write_tar(tmp_path / "in/shard-0.tar", bad)
    (tmp_path / "in/shard-1.tar").write_bytes(b"no tar" * 200)
    counts = run(tmp_path / "in", tmp_path / "a/b/out", "--image-threshold 0.6")
    assert counts == {"read": 8, "dropped by text": 1, "dropped by image": 0, "unreadable": 5, "kept": 2}
    assert not [path for name in ("escaped*", "absolute*") for path in tmp_path.rglob(name)]


def test_finished_work_is_not_redone(tars, tmp_path, monkeypatch):
    scored, image_scores = [], filter_data.image_scores

    def counting(name, triplets, batch_size):
        if len(scored) == 3 and interrupt:
            raise KeyboardInterrupt
        scored.extend(triplet.id for triplet in triplets)
        return image_scores(name, triplets, batch_size)

    monkeypatch.setattr(filter_data, "image_scores", counting)
    interrupt = True
    with pytest.raises(SystemExit, match="same command"):
        run(tars, tmp_path / "out", "--image-threshold 0.6")
    interrupt = False
    assert run(tars, tmp_path / "out", "--image-threshold 0.6")["kept"] == 6 and len(scored) == 9
    assert (
        run(tars, tmp_path / "out", "--image-threshold -1")["kept"] == 9 == len(kept(tmp_path / "out")) == len(scored)
    )
    assert (
        run(tars, tmp_path / "out", "--image-threshold -1 --text-threshold -1")["kept"]
        == 12
        == len(set(scored))
        == len(scored)
    )
    monkeypatch.setattr(filter_data, "encoder", None)
    assert run(tars, tmp_path / "out", "--image-threshold 0.6")["kept"] == 6 == len(kept(tmp_path / "out"))


def test_a_users_file_is_never_replaced(scene_file, tars, tmp_path):
    folder = shutil.copytree(scene_file.parent, tmp_path / "mine")
    for source in (tars, folder, folder / "triplets.jsonl"):
        with pytest.raises(SystemExit, match="choose another --out"):
            run(source, folder)
    assert lines(folder / "triplets.jsonl") == lines(scene_file)


def test_two_ranks_take_the_same_sample_from_a_stand_in_hub(tars, tmp_path):
    """The real hub client and the default data set's name, against a server on loopback."""
    files, fetched, commit = {file.name: file.read_bytes() for file in tars.iterdir()}, [], "c" * 40

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            assert "TripletCLIP/TripletCLIP-High-Quality" in self.path
            name = self.path.rsplit("/", 1)[1]
            siblings = [
                {"rfilename": n, "size": len(data), "blobId": n} for n, data in (files | {"README.md": b""}).items()
            ]
            body = files.get(name) or json.dumps({"id": "a/b", "sha": commit, "siblings": siblings}).encode()
            self.send_response(200)
            for header in (
                ("Content-Length", len(body)),
                ("X-Repo-Commit", commit),
                ("ETag", hashlib.sha1(body).hexdigest()),
            ):
                self.send_header(*map(str, header))
            self.end_headers()
            if self.command == "GET":
                fetched.append(name)
                self.wfile.write(body)

        do_HEAD = do_GET

    more = "--sample 6 --text-threshold -1 --image-threshold -1"
    assert run(tars, tmp_path / "local", more)["read"] == 6
    filter_data.encoder("text", TEXT).save(str(tmp_path / "text"))
    for part in filter_data.encoder("image", IMAGE):
        part.save_pretrained(tmp_path / "image")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "NO_PROXY": "127.0.0.1",
        }
        argv = [
            "filter_data.py",
            "--out",
            tmp_path / "hub",
            "--text-model",
            tmp_path / "text",
            "--image-model",
            tmp_path / "image",
            *more.split(),
        ]
        printed = command(torchrun("--nproc-per-node", 2, *argv), env=environment)
        command([sys.executable, *argv], env=environment)  # finished: nothing is downloaded again
        server.shutdown()
    assert printed.index("Download: about") < printed.index("dropped by text") and "seed 0" in printed
    assert kept(tmp_path / "hub") == kept(tmp_path / "local")
    assert len([name for name in fetched if name in files]) == 2 and not list((tmp_path / "hub").rglob("*.tar"))


def test_scores_on_real_photos_equal_the_libraries_one_pair_at_a_time(real_data, tmp_path):
    from sentence_transformers import SentenceTransformer, util
    from transformers import AutoImageProcessor, AutoModel

    true = lines(mmvp_triplets(real_data, tmp_path / "t.jsonl", int(os.environ.get("CR3_TEST_PAIRS", 10))))
    mixed = [
        row | {k: other[k] for k in ("neg_image", "neg_caption")}
        for row, other in zip(true, true[3:] + true[:3], strict=True)
    ]
    run(write_lines(tmp_path / "t.jsonl", true + mixed), tmp_path / "out", "--text-threshold -1 --image-threshold -1")
    ours, sbert = lines(tmp_path / "out/triplets.jsonl"), SentenceTransformer(TEXT)
    processor, dino = AutoImageProcessor.from_pretrained(IMAGE), AutoModel.from_pretrained(IMAGE)
    for row, record in zip(true + mixed, ours, strict=True):
        with torch.no_grad():
            pair = [
                dino(**processor(Image.open(row[k]), return_tensors="pt")).last_hidden_state[0, 0]
                for k in ("image", "neg_image")
            ]
        assert record["image_score"] == approx(util.cos_sim(*pair).item(), abs=1e-4)
        assert record["text_score"] == approx(
            util.cos_sim(sbert.encode(row["caption"]), sbert.encode(row["neg_caption"])).item(), abs=1e-4
        )
    for key in ("text_score", "image_score"):
        assert np.mean([r[key] for r in ours[: len(true)]]) > np.mean([r[key] for r in ours[len(true) :]]) + 0.3


def write_sources(folder):
    """Twelve triplets as three tars, as three folders and as a list, the same to the byte and the nanosecond."""
    samples = {
        str(n): {"image": b"P5 1 1 255 a", "neg_image": b"P5 1 1 255 b", "caption": b"%d" % n, "neg_caption": b"no"}
        for n in range(12)
    }
    rows = []
    for n in range(3):
        part = dict(list(samples.items())[4 * n : 4 * n + 4])
        write_tar(folder / f"tars/shard-{5 * n}.tar", part)
        (folder / f"unpacked/{n}").mkdir(parents=True)
        for key, sample in part.items():
            for member, data in sample.items():
                (folder / f"unpacked/{n}/{key}.{member}").write_bytes(data)
            rows.append({m: sample[m].decode() if "caption" in m else f"unpacked/{n}/{key}.{m}" for m in sample})
    write_lines(folder / "list.jsonl", rows)
    for file in folder.rglob("*"):
        os.utime(file, (1e9, 1e9))


@pytest.mark.parametrize(
    ("source", "keys", "captions"),
    [
        ("tars", "32e5c8481f2da0c3 52d78a6dfe1ed0da", "0 1 2 3 9 10"),
        ("unpacked", "8d3502ae21143744 f5aa62efc7defd1b", "0 1 2 3 8 9"),
        ("list.jsonl", "b730af926373776a", "0 4 5 6 7 11"),
    ],
)
def test_the_scores_keys_and_the_sample_are_those_of_every_release(tmp_path, source, keys, captions):
    """These values are what 9a59c30, d50857c and 24e5c5b give. With others, a stored folder would be scored again."""
    write_sources(tmp_path)
    run_filter(None, tmp_path / source, tmp_path / "out", "--sample 6 --seed 1")
    assert sorted(file.stem for file in tmp_path.glob("out/scores/*")) == keys.split()
    assert [row["caption"] for row in lines(tmp_path / "out/triplets.jsonl")] == captions.split()
