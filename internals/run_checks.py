"""What a run checks once its model is loaded: the base model, the disk, and that the parameters are still numbers."""

from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from internals import disk, folders, run_folder
from internals.collectives import gather, world_size
from internals.folders import Folder
from learner import Learner, Sample
from settings import Settings

FP32 = 4  # bytes a number
HEADER_BYTES = 2000  # of each shard of a tensor in a checkpoint, with its entry in the index


def check_base_model(folder: Path, model: str, digests: dict[str, str], newest: Path) -> None:
    """A checkpoint takes its frozen parameters and its KL reference from the base model again."""
    saved = run_folder.read_config(folder).get("model_digests")  # release 0.1 recorded none
    if not saved or saved == digests:
        return
    changed = sorted(name for name in saved | digests if saved.get(name) != digests.get(name))
    raise OSError(
        f"cannot resume {folder}: the weights of {model} are not those that it started from ({changed[0]} differs). "
        f"Put them back to go on from {newest}, or choose another --out"
    )


@torch.no_grad()
def is_finite(learner: Learner) -> bool:
    """Parameters can also be finite and so large that every output overflows. Every rank must call it."""
    stop = learner.policy.processor.tokenizer.eos_token_id
    logp = learner.logp([Sample(learner.policy.filler, [stop], weight=0.0)])
    shards = [each.to_local() if isinstance(each, DTensor) else each for each in [logp, *learner.parameters]]
    finite = torch.stack([shard.isfinite().all() for shard in shards]).all()
    return all(gather(bool(finite), "is_finite()"))


def check_disk(settings: Settings, learner: Learner, steps_done: int) -> None:
    headers = HEADER_BYTES * world_size()
    checkpoint_bytes = sum(headers + tensor.numel() * tensor.element_size() for tensor in learner.state().values())
    export_bytes = FP32 * sum(parameter.numel() for parameter in learner.policy.model.parameters())  # with adapters
    disk.check([checkpoints_need(settings, checkpoint_bytes, steps_done), export_need(settings, export_bytes)])


def checkpoints_need(settings: Settings, size: int, steps_done: int) -> disk.Need:
    """An old checkpoint is deleted only once the new one is whole."""
    folder = settings.folder / "checkpoints"
    present = [part for part in run_folder.checkpoints_of(settings.folder) if part.own() and not part.path.is_symlink()]
    saves = saves_to_come(settings, steps_done)
    if not saves:
        return disk.Need(folder, training=0, exporting=0, reused=0)
    count = saves if settings.overwrite else saves + len(present)
    kept = settings.keep + settings.keep_best
    first_save = 1 if settings.overwrite else 1 + len(present)  # there may be more than are to be kept
    most = max(first_save, min(count, kept + 1))
    reused = sum(map(bytes_of, present)) + left_by_a_kill(folder / "step")
    return disk.Need(folder, training=most * size, exporting=min(count, kept) * size, reused=reused)


def saves_to_come(settings: Settings, steps_done: int) -> int:
    """At most: with --keep-best, any validation may be the best so far."""
    count = 0
    for step in range(steps_done + 1, settings.last_step + 1):
        may_be_best = settings.keep_best and (step - settings.format_warmup) % settings.eval_every == 0
        count += may_be_best or step % settings.save_every == 0 or step == settings.last_step
    return count


def export_need(settings: Settings, size: int) -> disk.Need:
    """An earlier export stays until the new one is whole, unless --overwrite deletes it first."""
    folder = settings.folder / "model"
    left = left_by_a_kill(folder)
    if settings.overwrite:
        deleted = sum(map(bytes_of, run_folder.exports_of(settings.folder)))
        return disk.Need(folder, training=0, exporting=size, reused=left + deleted)
    return disk.Need(folder, training=left, exporting=size, reused=left)


def bytes_of(part: Folder) -> int:
    files = [part.path / name for name in part.listing()]
    return sum(file.stat().st_size for file in files if file.is_file())


def left_by_a_kill(target: Path) -> int:
    files = folders.files_in(folders.partial_path(target))
    return sum(file.stat().st_size for file in files.values())
