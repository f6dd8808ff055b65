"""A run's checkpoint as a model: its parameters, laid over those of the model that the run started from."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cr3.errors import UserError
from cr3.fsdp import on_first_rank
from cr3.model import checkpoint_files, lora, sources
from cr3.stored.runs import is_dithered, read_config

PREFIX = "model."  # a checkpoint has the Policy's names


@torch.no_grad()
def apply_checkpoint(model: Any, folder: Path, merge: bool = True) -> None:
    """Make the model what an export at that step would be: whole and in fp32. Every rank must call it."""
    on_first_rank(lambda: check_starting_model(folder))
    parameters = {PREFIX + name: parameter.detach() for name, parameter in model.float().named_parameters()}
    state = {}
    for name, shape in saved_shapes(folder).items():
        if name.endswith((".lora_a", ".lora_b")) and adapted_by(name) in parameters:
            state[name] = torch.empty(shape)
        elif name in parameters and parameters[name].shape == shape:
            state[name] = parameters[name]
        else:
            raise UserError(f"{folder} was not trained from {model.name_or_path}, which has no {name} of {list(shape)}")
    checkpoint_files.load(folder, state)
    if is_dithered(read_config(sources.run_of(folder))):
        for name, parameter in model.named_parameters():
            parameter.near_the_grid &= PREFIX + name not in state
    if merge:
        merge_adapters(parameters, state)
    else:
        attach_adapters(model, state)


def check_starting_model(folder: Path) -> None:
    """Whatever was frozen comes from it."""
    run = sources.run_of(folder)
    config = read_config(run)
    model = sources.starting_model(run, config["model"])
    recorded = config["model_digests"]
    if recorded and recorded != sources.weight_digests(model):
        raise UserError(
            f"cannot load {folder}: the weights of {model} are not those that it was trained from. Put them back"
        )


def saved_shapes(folder: Path) -> dict[str, torch.Size]:
    """Of the parameters only: a name with a slash is Adam's, or the KL reference's."""
    try:
        entries = checkpoint_files.Reader(folder).read_metadata().state_dict_metadata
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"cannot load {folder}: its index is damaged ({error!r}). Give another checkpoint") from error
    return {name: entry.size for name, entry in entries.items() if "/" not in name}


def adapted_by(name: str) -> str:
    return name.rpartition(".")[0] + ".weight"


def merge_adapters(parameters: dict[str, Tensor], state: dict[str, Tensor]) -> None:
    """A layer at a time, so that the model is never held twice."""
    for a in [name for name in state if name.endswith(".lora_a")]:
        b = a.removesuffix("a") + "b"
        name = adapted_by(a)
        merged = lora.merge({name: parameters[name], a: state[a], b: state[b]})
        parameters[name].copy_(merged[name])


def attach_adapters(model: Any, state: dict[str, Tensor]) -> None:
    """As they were in training."""
    for name in [name.removesuffix(".lora_a") for name in state if name.endswith(".lora_a")]:
        path = name.removeprefix(PREFIX)
        layer = lora.LoraLinear(model.get_submodule(path), len(state[f"{name}.lora_a"]), torch.Generator())
        layer.lora_a.copy_(state[f"{name}.lora_a"])
        layer.lora_b.copy_(state[f"{name}.lora_b"])
        model.set_submodule(path, layer)
