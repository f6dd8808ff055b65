"""A short run's losses and gradient norms, as release 0.2.0 logged them. A change of bookkeeping must not move them."""

import json
import tarfile

import pytest
from pytest import approx
from stored.weights import draw_weights

from helpers import ROOT, history, run_ranks, train_with_random_reward

PINNED = ROOT / "tests/stored/losses.json"
SHORT = "--steps 4 --batch-size 4 --group-size 3 --max-new-tokens 5 --val-size 3 --eval-every 2 --max-pixels 3136"


def short_run(folder, flags, ranks):
    with tarfile.open(ROOT / "tests/stored/24e5c5b.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    draw_weights(folder / "base")
    argv = f"--model {folder}/base --data {folder}/run/scenes --out {folder}/new {SHORT} {flags}"
    run_ranks(ranks, train_with_random_reward, argv.split())
    return {key: [line[key] for line in history(folder / "new") if key in line] for key in ("loss", "grad_norm")}


@pytest.mark.parametrize("pinned", json.loads(PINNED.read_text()), ids=lambda run: f"{run['flags']} on {run['ranks']}")
def test_the_losses_are_the_releases(pinned, tmp_path):
    for key, values in short_run(tmp_path, pinned["flags"], pinned["ranks"]).items():
        assert values == approx(pinned[key], rel=1e-3, abs=1e-6), key  # another CPU rounds otherwise
