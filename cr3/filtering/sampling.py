"""Which entries the filter reads: whole shards in a random order, then a random part of one more."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cr3.data.records import Record
from cr3.filtering.saving import load_scores
from cr3.filtering.shards import Shard

TYPICAL_SHARD = 1840  # triplets; only for guessing the size of the download

Share = tuple[Shard, int]  # a shard and its quota: how many of its entries are in the sample
Place = tuple[int, int]  # sorts entries as the source has them


def random_order(shards: Sequence[Shard], seed: int) -> list[Shard]:
    return random.Random(seed).sample(shards, len(shards))


def source_order(used: Sequence[Share], shards: Sequence[Shard]) -> list[Share]:
    return sorted(used, key=lambda share: shards.index(share[0]))


def quotas_of(counts: Sequence[int], left: int) -> list[int]:
    """How much to take from shards of these sizes, when the sample lacks `left` entries.

    >>> quotas_of([4, 4, 4], left=6)
    [4, 2, 0]
    """
    quotas = []
    for count in counts:
        quotas.append(max(0, min(count, left)))
        left -= count
    return quotas


def sample_of(shard: Shard, count: int, quota: int, seed: int) -> list[int]:
    """The indices of `quota` of the shard's `count` entries. A larger quota only adds to them."""
    rng = random.Random(f"{seed}/{shard.name}")
    order = rng.sample(range(count), count)
    return sorted(order[: max(0, quota)])


def read_sample(
    used: Sequence[Share], seed: int, scores_file: Callable[[Shard], Path]
) -> Iterator[tuple[Place, Record]]:
    """The saved record of each entry of the sample."""
    for number, (shard, quota) in enumerate(used):
        records = load_scores(scores_file(shard))
        # The shards of a list interleave, so only the position in the list orders their entries.
        block = number if shard.stride == 1 else 0
        for index in sample_of(shard, len(records), quota, seed):
            position = shard.first + index * shard.stride
            yield (block, position), records[index]


def print_plan(order: Sequence[Shard], size: int, seed: int, keep_downloads: bool) -> None:
    print(f"Sampling up to {size:,} triplets from {len(order)} shard(s) with seed {seed}:")
    print("whole shards in a random order, then a random part of one more.", flush=True)
    downloads = [shard.size for shard in order]
    total_gb = sum(downloads) / 1e9
    if not total_gb:
        return
    needed = -(-size // TYPICAL_SHARD)  # shards, rounded up
    likely_gb = sum(downloads[:needed]) / 1e9
    amount = f"about {likely_gb:.1f} GB of {total_gb:.1f} GB"
    fate = "kept" if keep_downloads else "deleted once it is filtered"
    print(f"Download: {amount}, if a shard holds {TYPICAL_SHARD:,} triplets. Each is {fate}.", flush=True)
