"""The benchmarks, one record each. To add one, write its loader, and give it a record. No torch."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cr3.errors import UserError
from cr3.evaluation import loaders
from cr3.evaluation.cells import tidy
from cr3.evaluation.files import Missing, check_once, find, refuse
from cr3.evaluation.items import Item
from cr3.evaluation.vlmevalkit import MME_REASONING, ROTATION, vlmevalkit

Shares = Mapping[str, Any]  # metric -> percent, or an array of them

WHOLE_SPLIT = 1000  # MMBench's published splits have more questions than this


@dataclass(frozen=True)
class Benchmark:
    loader: Callable[[Path], list[Item]]  # each item names the rule that judges it, and its metrics
    files: Sequence[str]  # patterns of the file that the loader is given. With none, it is given the user's path
    publisher: str
    folder: str  # what a download holds
    headline: str = "accuracy"  # the metric that is reported as "score"
    combined: Callable[[Shares], Shares] | None = None  # in its place, a score that is made of several
    unit_size: int | None = None  # the questions that one example must have
    is_general: bool = False  # of the paper's Table 4, and not like its three tasks


def mme_sums(shares: Shares) -> Shares:
    total = sum(shares.values())
    reasoning = sum(share for metric, share in shares.items() if metric.startswith(MME_REASONING))
    return {"score": total, "perception": total - reasoning, "reasoning": reasoning}


def mean_of_three(shares: Shares) -> Shares:
    return {"score": sum(shares.values()) / 3}


def toolkit(name: str, stem: str, **others: Any) -> Benchmark:
    files = [f"{stem}.tsv", f"{stem}_V11.tsv"]
    benchmark = Benchmark(partial(vlmevalkit, name), files, "github.com/open-compass/VLMEvalKit", files[0])
    return replace(benchmark, is_general=True, **others)


BENCHMARKS = {
    "mmvp": Benchmark(
        loaders.mmvp,
        files=["[Qq]uestions.[cC][sS][vV]", "*.csv"],
        publisher="huggingface.co/datasets/MMVP/MMVP",
        folder="Questions.csv and MMVP Images/",
        headline="pair",
        unit_size=2,
    ),
    "winoground": Benchmark(
        loaders.winoground,
        files=["*examples.jsonl", "*.parquet"],
        publisher="huggingface.co/datasets/facebook/winoground (gated)",
        folder="the test parquet file, or examples.jsonl with images/ or images.zip",
        headline="group",
        unit_size=4,
    ),
    "cola": Benchmark(
        loaders.cola,
        files=["COLA_multiobjects*.json"],
        publisher="github.com/arijitray1993/COLA",
        folder="COLA_multiobjects_matching_benchmark.json, and in images/ the files that its URLs name",
        headline="group",
        unit_size=4,
    ),
    "triplets": Benchmark(
        loaders.triplets,
        files=["triplets.jsonl"],
        publisher="filter_data.py or scenes.py",
        folder="triplets.jsonl and its images",
        headline="group",
        unit_size=4,
    ),
    "questions": Benchmark(loaders.own_questions, [], "a file of your own", "a file such as train.py's --val-data"),
    "sugarcrepe": Benchmark(
        loaders.sugarcrepe,
        files=[],
        publisher="github.com/RAIVNLab/sugar-crepe",
        folder="its files in sugarcrepe/ or data/, and COCO's val2017/ or one images/",
        headline="both_orders",
        unit_size=2,
    ),
    "vsr": Benchmark(
        loaders.vsr,
        files=["random/test.jsonl", "test.jsonl"],
        publisher="github.com/cambridgeltl/visual-spatial-reasoning",
        folder="random/test.jsonl, and COCO's train2017/ and val2017/ or one images/",
        is_general=True,
    ),
    "tallyqa": Benchmark(
        loaders.tallyqa,
        files=["test.json"],
        publisher="github.com/manoja328/TallyQA_dataset",
        folder="test.json, and Visual Genome's VG_100K/ and VG_100K_2/",
        is_general=True,
    ),
    "mmbench": toolkit("mmbench", "MMBench_DEV_EN", headline="circular"),
    "mme": toolkit("mme", "MME", combined=mme_sums, unit_size=2),
    "mmmu": toolkit("mmmu", "MMMU_DEV_VAL", headline="validation"),
    "hallusionbench": toolkit("hallusionbench", "HallusionBench", combined=mean_of_three),
    "mmstar": toolkit("mmstar", "MMStar"),
    "ocrbench": toolkit("ocrbench", "OCRBench"),
}
GENERAL = [name for name, benchmark in BENCHMARKS.items() if benchmark.is_general]


def kind(name: str) -> str:
    """The benchmark of a name that may have a label.

    >>> kind("triplets-raw")
    'triplets'
    """
    return name.split("-")[0]


def load(name: str, path: Path, limit: int | None = None, has_reward: bool = False) -> list[Item]:
    """The benchmark's items: all, or the first `limit` and the rest of their groups."""
    benchmark = BENCHMARKS[name]
    try:
        file = find(path, *benchmark.files) if benchmark.files else path
        items = loaders.own_questions(file, has_reward) if has_reward else benchmark.loader(file)
        if not items:
            raise Missing(f"there are no questions in {path}")
        check_complete(name, items)
        units = {item.unit for item in items[:limit]}
        items = [item for item in items if item.unit in units]
        check_images(items)
    except Missing as error:
        where = f"{benchmark.publisher}. The folder holds {benchmark.folder}"
        raise UserError(f"{name}: {error}. Get the data from {where}.") from None
    return items


def check_images(items: Sequence[Item]) -> None:
    missing = {}  # image -> a row that shows it
    for item in items:
        for image in item.question.images:
            if isinstance(image, Path) and not image.exists():
                missing[image] = item.question.source
    if missing:
        first = next(iter(missing))
        raise Missing(f"{len(missing)} image(s) are missing, such as {first} for {missing[first]}")


def check_complete(name: str, items: Sequence[Item]) -> None:
    """Each question stands once, with all of the questions that it must be right with."""
    check_once(((item.question.source, {"index": item.question.id}) for item in items), "index")
    units = defaultdict(list)
    for item in items:
        units[item.unit].append(item)
        if item.rule == "option" and any(item.options.values()) and not item.options.get(item.question.answer):
            warn(f"{item.question.source}: the answer is {item.question.answer}, and that option has no text")
    if size := BENCHMARKS[name].unit_size:
        refuse([broken_unit(name, size, unit) for unit in units.values() if len(unit) != size], "cannot be scored")
    if name == "mmbench" and any(len(unit) > 1 or rotation(unit[0]) for unit in units.values()):
        problems = [problem for unit in units.values() for problem in missing_rotations(unit)]
        if len(units) < WHOLE_SPLIT:
            refuse(problems, "cannot be scored")
        elif problems:  # the publisher may have rotated some questions less, and that file must still be scored
            warn(f"{len(problems)} rotation(s) are missing, such as {problems[0]}")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def broken_unit(name: str, size: int, unit: Sequence[Item]) -> str:
    question = unit[0].question
    scheme = "pairs" if size == 2 else f"groups of {size}"
    problem = f"{name} is scored in {scheme}, and that of index {question.id} has {len(unit)} row(s)"
    mend = "add the missing partner, or drop the rest" if len(unit) < size else "check the benchmark's name"
    return f"{question.source}: {problem}; {mend}"


def rotation(item: Item) -> int:
    index = item.question.id
    return int(index) // ROTATION if index.isdecimal() else 0


def missing_rotations(unit: Sequence[Item]) -> Iterator[str]:
    """There is a rotation for each option that moves. One such as "All of the above" may stay where it is."""
    first = unit[0]
    index = first.question.id
    if not index.isdecimal() or str(int(index) % ROTATION) != first.unit:
        return  # grouped by a g_index of the file's own
    moving = [label for label in first.options if len({tidy(item.options.get(label)) for item in unit}) > 1]
    rotations = set(map(rotation, unit))
    for missing in sorted(set(range(max(len(moving), len(rotations), 2))) - rotations):
        problem = f"index {index} is missing its rotation {int(first.unit) + missing * ROTATION}"
        yield f"{first.question.source}: {problem}; add it, or drop the question's other rows"
