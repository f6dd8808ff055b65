"""The filter's downloads, with the real hub client, against a server on loopback."""

import hashlib
import http.server
import json
import random
import tarfile
import threading
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest
import tenacity

import filter_data
from cr3.filtering import shards

FILES = {f"{number}.tar": bytes(1024 * (number + 2)) for number in range(3)}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """`faults` maps a method and a name to what the next requests get: a status, or 0 for a dropped connection."""
    state = SimpleNamespace(faults={}, fetched=[], arrived={name: threading.Event() for name in FILES})

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].rsplit("/", 1)[1]
            siblings = [{"rfilename": each, "size": len(data), "blobId": each} for each, data in FILES.items()]
            body = FILES.get(name) or json.dumps({"id": "a/b", "sha": "c" * 40, "siblings": siblings}).encode()
            status = (state.faults.get((self.command, name)) or [200]).pop(0)
            if not status:
                return
            if status == 402:
                body = json.dumps({"error": "The quota is used up."}).encode()
            self.send_response(status)
            headers = {"Content-Length": len(body), "X-Repo-Commit": "c" * 40, "ETag": hashlib.sha1(body).hexdigest()}
            headers |= {"X-Error-Code": "GatedRepo", "X-Error-Message": "Ask the owners."} if status == 403 else {}
            headers |= {"X-Error-Message": "The quota is used up."} if (self.command, status) == ("HEAD", 402) else {}
            for header, value in headers.items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)
            if self.command == "GET" and status == 200 and name in FILES:
                state.fetched.append(name)
                state.arrived[name].set()

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub, "HfApi", lambda: huggingface_hub.hf_api.HfApi(endpoint, token=False))
        download = huggingface_hub.hf_hub_download
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(download, endpoint=endpoint, token=False))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(tenacity, "wait_exponential", tenacity.wait_none)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield state
        server.shutdown()


def test_a_busy_hub_and_a_dropped_connection_are_tried_again(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "read_tar", lambda tar, scratch: tar.read_bytes())
    hub.faults = {("GET", "b"): [429, 503, 0], ("GET", "0.tar"): [503, 0, 503]}
    assert shards.find_shards("a/b")[0].read(tmp_path) == FILES["0.tar"]
    assert not any(hub.faults.values())


@pytest.mark.parametrize(("request_", "status"), [(("GET", "b"), 404), (("HEAD", "0.tar"), 403)])
def test_a_refusal_gives_the_hubs_reason_and_the_mend_at_once(hub, tmp_path, request_, status):
    hub.faults = {request_: [status, status]}
    reason = {404: "404: Not Found", 403: "403: Ask the owners."}[status]
    with pytest.raises(ValueError, match=f"{reason}.*huggingface.co/datasets/a/b.*hf auth login"):
        shards.find_shards("a/b")[0].read(tmp_path)
    assert hub.faults[request_] == [status]


@pytest.mark.parametrize("request_", [("GET", "b"), ("HEAD", "0.tar"), ("GET", "0.tar")])
def test_a_refusal_for_payment_gives_the_hubs_reason_and_does_not_blame_the_network(hub, tmp_path, request_):
    hub.faults = {request_: [402, 402]}
    with pytest.raises(ValueError, match=r"\(402: The quota is used up.\): once that is mended"):
        shards.find_shards("a/b")[0].read(tmp_path)
    assert hub.faults[request_] == [402]


def test_the_next_shard_downloads_while_this_one_is_scored_and_no_needless_one(hub, tmp_path, monkeypatch):
    order = random.Random(0).sample(list(FILES), 3)
    overlapped = []
    monkeypatch.setattr(shards, "read_tar", lambda *_: ["an entry"])
    monkeypatch.setattr(filter_data, "complete", lambda *_: overlapped.append(hub.arrived[order[1]].wait(20)))
    with pytest.raises(SystemExit, match="no triplet of a/b can be read"):
        filter_data.main(["--source=a/b", "--sample=2", f"--out={tmp_path}"])
    assert overlapped == [True, True] and hub.fetched == order[:2]


@pytest.mark.parametrize("names", ["0.jpg 0.txt", "0.image 0.neg_image 0.txt 0.neg_txt"])
def test_the_first_shard_of_another_layout_stops_the_filter(hub, tmp_path, monkeypatch, names):
    with tarfile.open(tmp_path / "other.tar", "w") as archive:
        for name in names.split():
            archive.addfile(tarfile.TarInfo(name))
    for name in FILES:
        monkeypatch.setitem(FILES, name, (tmp_path / "other.tar").read_bytes())
    found = ", ".join(sorted(names.split()))
    with pytest.raises(SystemExit, match=f"tar holds {found}, but .* KEY.image, KEY.neg_image, KEY.caption, KEY.neg_c"):
        filter_data.main(["--source=a/b", f"--out={tmp_path}/out"])
    assert len(hub.fetched) == 1 and not (tmp_path / "out/triplets.jsonl").exists()


@pytest.mark.parametrize(("names", "bad"), [("README", 0), ("0.image 0.neg_image 0.caption", 1)])
def test_a_lone_file_or_a_lone_bad_sample_does_not_stop_the_filter(tmp_path, names, bad):
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        for name in names.split():
            archive.addfile(tarfile.TarInfo(name))
    [shard] = shards.find_shards(str(tmp_path / "odd.tar"))
    assert [type(entry) for entry in shard.read(tmp_path / "scratch")] == [str] * bad


def test_a_tgz_beside_its_unpacked_folder_is_read_once(tmp_path):
    (tmp_path / "part").mkdir()
    for name in ("part/0.caption", "part.tgz"):
        (tmp_path / name).touch()
    assert [shard.name for shard in shards.find_shards(str(tmp_path))] == ["part"]
