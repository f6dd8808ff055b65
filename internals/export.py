"""Writing the trained model as a folder that other programs load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fsdp
from internals import publishing


def export(target: Path, model: Any, processor: Any, merge: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> None:
    """Write a plain transformers folder, in fp32: rounding to bf16 would undo much of a run at a rate of 1e-6."""
    parameters = {}
    for name, parameter in model.named_parameters():  # lists a tied one once
        gathered = fsdp.whole(parameter.detach())
        if fsdp.rank() == 0:
            parameters[name] = gathered.to("cpu", torch.float32)

    def write() -> None:
        config = type(model.config).from_dict(model.config.to_dict())
        with torch.device("meta"):  # a stock model: the live one has FSDP's class names, and maybe adapters
            plain = type(model)._from_config(config, dtype=torch.float32)
        plain.generation_config = model.generation_config
        with publishing.writing(target) as partial:
            plain.save_pretrained(partial, state_dict=merge(parameters))
            processor.save_pretrained(partial)

    fsdp.on_first_rank(write)
