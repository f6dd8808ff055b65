"""A model folder or hub name, checked, and its model made ready for our attention."""

import logging
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from cpu_linear import CpuLinear
from internals import attention, families


def load_config(name: str) -> Any:
    """The model's config, or one line that says why it cannot be used."""
    exported = Path(name) / "model"
    if (exported / "config.json").exists():
        raise ValueError(f"{name} is a run folder: give its trained model, {exported}")
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # two lines for each retry
    try:
        entries, _ = transformers.PreTrainedConfig.get_config_dict(name)
    except Exception as error:  # the hub client's errors have no common base
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"cannot load {name}: check the name or folder, and the network ({reason})") from error
    model_type = entries.get("model_type")
    if model_type == "internvl_chat":
        twin = Path(name).name if "InternVL" in name else "InternVL3-2B"
        raise ValueError(f"{name} needs remote code: use its -hf checkpoint, such as OpenGVLab/{twin}-hf")
    if model_type not in families.BY_MODEL_TYPE:
        found = f"is of type {model_type}" if model_type else "has no config.json that names a model type"
        raise ValueError(f"{name} {found}: use a Qwen2.5-VL, InternVL3 (-hf) or SmolVLM model")
    return transformers.AutoConfig.from_pretrained(name)


def load_model(name: str) -> Any:
    """On the CPU and in the checkpoint's own precision, mapped from its files."""
    return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="auto")


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    """The only thing that is read from the generation config: its sampling is nearly greedy."""
    listed = model.generation_config.eos_token_id
    if not isinstance(listed, list):
        listed = [listed]
    return {tokenizer.eos_token_id, *listed} - {None}


def adapt(model: Any, max_pixels: int) -> None:
    """Give the decoder our attention, and make changes that save time and leave the results as they are."""
    model.config.cr3_max_pixels = max_pixels  # an export remembers the image size that it was trained on
    attention.install(model)
    rotary = model.get_decoder().rotary_emb
    if getattr(rotary, "rope_type", "") == "dynamic":
        rotary.rope_type = "default"  # equal within the context, which we never pass; its check stalls every token
    for layer in nn.ModuleList([*blocks(model), model.lm_head]).modules():
        if type(layer) is nn.Linear:
            layer.__class__ = CpuLinear
    families.BY_MODEL_TYPE[model.config.model_type].adapt(model)


def blocks(model: nn.Module) -> list[nn.Module]:
    """The transformer blocks of the tower and of the decoder."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def recompute_blocks(model: Any, **options: Any) -> None:
    """Have each block of a model, or of its tower, keep only its input. The options are checkpoint()'s."""
    model.activation_checkpointing_enable({"use_reentrant": False, **options})
    model.disable_input_require_grads()  # a hook that only reentrant checkpoints need
    for block in blocks(model):
        block.training = True  # a block recomputes only in training mode; its children stay in eval mode
