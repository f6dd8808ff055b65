"""Without --data, a run trains on data/triplets.jsonl, and has filter_data.py make it if it is missing."""

import os
import subprocess
import sys
from pathlib import Path

from cr3 import SCRIPTS, fsdp
from cr3.data.records import changed, read_object
from cr3.errors import UserError
from cr3.filtering.saving import is_as_filtered

FILE = Path("data/triplets.jsonl")
PAPERS = {  # section 3.2, as filter.json has it
    "source": "TripletCLIP/TripletCLIP-High-Quality",
    "sample": 185_000,
    "text_threshold": 0.7,
    "image_threshold": 0.75,
}


def make() -> None:
    """Each rank filters its share in a process of its own, which gives the GPU's memory back."""
    fsdp.say(
        f"There is no --data and no {FILE}, so filter_data.py makes the paper's data first. It will download "
        f"{PAPERS['sample']:,} triplets of {PAPERS['source']}, a shard at a time, and about 0.8 GB of SBERT and DINOv2"
    )
    joining = {"TORCHELASTIC_USE_AGENT_STORE": "True"}  # they meet in the store that the ranks have already
    if subprocess.run([sys.executable, SCRIPTS / "filter_data.py"], env=os.environ | joining).returncode:
        raise UserError(
            "the paper's data could not be made (see above). Mend that and run this again, or give --data. "
            "For a quick trial, `python scenes.py data/scenes` (installed: `cr3 scenes`) draws some: --data data/scenes"
        )
    fsdp.meet("the end of the filter")


def whose() -> str:
    """A line to say what the file holds."""
    line = f"There is no --data, so this run takes {FILE}"
    if not is_as_filtered(FILE.parent):
        return f"{line}, which is not the paper's data: no filter.json beside it describes these rows"
    settings = read_object(FILE.with_name("filter.json")).get("settings", {})
    flags = " ".join(f"--{name.replace('_', '-')} {settings.get(name)}" for name in PAPERS)
    return f"{line}, which is {'not ' * bool(changed(settings, PAPERS))}the paper's data: it was filtered with {flags}"
