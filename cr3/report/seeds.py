"""Which runs differ only in seed, and their mean and spread. The spread is always the sample standard deviation."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, fields
from statistics import fmean, stdev

from cr3.data.records import Record, changed
from cr3.report.runs import Run
from cr3.stored.runs import upgraded
from cr3.training.settings import Settings

Experiment = list[Run]  # one run for each seed

# What config.json says of where and how a run was kept and computed, and not of what it learns. Every other entry,
# such as the record of the code, makes another experiment: runs that are wrongly averaged would hide a result.
INCIDENTAL = {setting.name for setting in fields(Settings) if setting.metadata.get("free")} - {"data", "val_data"}
INCIDENTAL |= {"format_version", "device", "ranks", "versions", "model_files"}
DEFAULTS = {setting.name: setting.default for setting in fields(Settings) if setting.default is not MISSING}


def recipe(config: Record) -> Record:
    """What two runs must share to be seeds of one experiment."""
    entries = DEFAULTS | upgraded(config)  # an earlier release had fewer settings
    ignored = {"seed", *INCIDENTAL}
    if "data_fingerprint" in entries:  # which stands for the data, wherever its file is
        ignored.add("data")
    if "val_fingerprint" in entries:
        ignored.add("val_data")
    if entries["model_digests"]:
        ignored.add("model")
    if isinstance(entries.get("model"), str):
        entries["model"] = os.path.normpath(entries["model"])
    return {name: value for name, value in entries.items() if name not in ignored and value is not None}


def differences(configs: Sequence[Record]) -> list[str]:
    """The entries that keep these from being seeds of one experiment."""
    recipes = [recipe(config) for config in configs]
    names = dict.fromkeys(name for each in recipes for name in each)
    return [name for name in names if any(changed(each, {name: recipes[0].get(name)}) for each in recipes)]


def alike(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs by recipe, in the order first seen."""
    recipes: list[Record] = []
    found: list[list[Run]] = []
    for run in runs:
        its_recipe = recipe(run.config)
        if its_recipe not in recipes:
            recipes.append(its_recipe)
            found.append([])
        found[recipes.index(its_recipe)].append(run)
    return found


def seeds_of(runs: Sequence[Run]) -> list[str]:
    return [str(run.config.get("seed", DEFAULTS["seed"])) for run in runs]


def repeats_a_seed(runs: Sequence[Run]) -> bool:
    """Then one is a copy, or they differ in something that config.json does not hold. A mean would mislead."""
    return len(set(seeds_of(runs))) < len(runs)


def by_experiment(runs: Sequence[Run]) -> list[Experiment]:
    experiments = []
    for same_recipe in alike(runs):
        if repeats_a_seed(same_recipe):
            experiments += [[run] for run in same_recipe]
        else:
            experiments.append(same_recipe)
    return experiments


def names_of(runs: Sequence[Run]) -> str:
    return ", ".join(run.name for run in runs)


def mean_and_spread(values: Sequence[float], sign: str = "") -> str:
    """One value has no spread.

    >>> mean_and_spread([1, 2, 6]), mean_and_spread([4], sign="+")
    ('3.0 ± 2.6', '+4.0')
    """
    mean = f"{fmean(values):{sign}.1f}"
    return f"{mean} ± {stdev(values):.1f}" if len(values) > 1 else mean
