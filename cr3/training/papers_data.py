"""Without --data, a run trains on the paper's data, and has filter_data.py make it if it is missing."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from cr3 import SCRIPTS, fsdp
from cr3.errors import UserError

FILE = Path("data/triplets.jsonl")
OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "OMP_NUM_THREADS")


def fetched() -> Path:
    if fsdp.on_first_rank(FILE.exists):
        return FILE
    fsdp.say(
        f"There is no --data and no {FILE}, so filter_data.py makes the paper's data first. It will download 185,000 "
        "triplets of TripletCLIP/TripletCLIP-High-Quality, a shard at a time, and about 0.8 GB of SBERT and DINOv2"
    )
    alone = {name: value for name, value in os.environ.items() if not name.startswith(OF_TORCHRUN)}
    with contextlib.ExitStack() as started:
        process = None
        if fsdp.rank() == 0:
            process = subprocess.Popen([sys.executable, SCRIPTS / "filter_data.py"], env=alone)
            started.callback(process.terminate)
        while (code := fsdp.on_first_rank(lambda: exit_code(process))) is None:  # it may outlast a collective's timeout
            pass
    if code:
        raise UserError(
            "the paper's data could not be made (see above). Mend that and run this again, or give --data. "
            "For a quick trial, `python scenes.py data/scenes` (installed: `cr3 scenes`) draws some: --data data/scenes"
        )
    return FILE


def exit_code(process: subprocess.Popen[bytes] | None) -> int | None:
    """None if it is still running after a minute."""
    assert process
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(60)
    return None
