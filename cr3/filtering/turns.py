"""Working through the shards in turns: in each, every rank filters one shard and saves its scores."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

from tqdm import tqdm

from cr3.data.records import Record
from cr3.filtering.progress import Rule
from cr3.filtering.ranks import RANK, RANKS, gather
from cr3.filtering.sampling import Share, quotas_of, sample_of
from cr3.filtering.saving import load_scores, save_scores, scratch_folder
from cr3.filtering.shards import Shard, TripletOrError

# Takes a shard's entries and records, the indices of the records to complete, and a folder for images.
FilterShard = Callable[[list[TripletOrError], list[Record], list[int], str], None]


def take_turns(
    shards: Sequence[Shard],
    size: int,
    seed: int,
    out: Path,
    scores_file: Callable[[Shard], Path],
    rule: Rule,
    filter_shard: FilterShard,
) -> Iterator[Share]:
    """Go on until the sample has `size` entries. Every rank yields every shard that is used, with its quota."""
    downloads: dict[int, AsyncResult[object]] = {}  # by the turn that they are for

    def scratch_of(start: int) -> Path:
        return scratch_folder(out, RANK) / str(start)

    def fetch_ahead(start: int) -> None:
        for shard in shards[start + RANK :][:1]:
            if shard.fetch and not scores_file(shard).exists():
                downloads[start] = pool.apply_async(shard.fetch, [scratch_of(start)])

    def take_turn(start: int, left: int) -> list[int]:
        """Filter this rank's shard of the turn. Returns every rank's quota."""
        name = f"counts/{RANKS}/{start}"
        if start + RANK >= len(shards):  # the last turn may have too few
            return quotas_of(gather(name, 0), left)
        shard = shards[start + RANK]
        file = scores_file(shard)
        if start in downloads:
            downloads.pop(start).get()
        entries, records = open_or_resume(shard, file, scratch_of(start))
        quotas = quotas_of(gather(name, len(records)), left)
        if sum(quotas) < left:
            fetch_ahead(start + RANKS)
        wanted = sample_of(shard, len(records), quotas[RANK], seed)
        if any(rule(records[index]) is None for index in wanted):
            entries = entries or shard.open(scratch_of(start))
            filter_shard(entries, records, wanted, f"images/{file.stem}")
            save_scores(file, shard, records)
        return quotas

    left = size
    total = size if shards[0].size else None  # a local source may be far smaller than the sample
    with tqdm(total=total, unit=" triplets", disable=RANK > 0) as bar, ThreadPool(1) as pool:
        for start in range(0, len(shards), RANKS):
            scratch_of(start).mkdir(parents=True, exist_ok=True)
            quotas = take_turn(start, left)
            shutil.rmtree(scratch_of(start))
            for rank, quota in enumerate(quotas):
                if quota:
                    yield shards[start + rank], quota
            bar.update(sum(quotas))
            left -= sum(quotas)
            if left == 0:
                break
    gather(f"finished/{RANKS}", 0)  # every rank's scores are on the disk


def open_or_resume(shard: Shard, file: Path, scratch: Path) -> tuple[list[TripletOrError] | None, list[Record]]:
    """The shard's entries and records. One with saved scores stays closed, since opening may mean a download."""
    if file.exists():
        return None, load_scores(file)
    entries = shard.open(scratch)
    return entries, [{} for _ in entries]
