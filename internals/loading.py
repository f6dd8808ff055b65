"""A model folder or hub name, checked, and its model made ready for our attention."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from cpu_linear import CpuLinear
from internals import attention, families, sources

SUPPORTED = "use a Qwen2.5-VL, Qwen3-VL (dense), Qwen2-VL, InternVL3 (-hf) or SmolVLM model"
MOST_NAMES = 12  # of weights, in one message


def load_config(name: str) -> Any:
    """The model's config, or one line that says why it cannot be used."""
    source = sources.resolve(name)
    try:
        config = base_config(source.base)
    except ValueError as error:
        if source.checkpoints:
            raise ValueError(f"{name} needs the model that its run started from, but {error}") from error
        raise
    config.update(source.remembered)
    return config


def base_config(name: str) -> Any:
    sources.refuse_other_parts_of_a_run(name)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # two lines for each retry
    try:
        entries, _ = transformers.PreTrainedConfig.get_config_dict(name)
    except Exception as error:  # the hub client's errors have no common base
        reason = first_line(error)
        raise ValueError(f"cannot load {name}: check the name or folder, and the network ({reason})") from error
    check_kind(name, entries)
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except Exception as error:  # nor have those of a config's validation
        raise ValueError(f"cannot load {name}: mend its config.json ({' '.join(str(error).split())})") from error
    feature = unsupported_feature(config.text_config)
    if feature:
        raise ValueError(f"{name} has an architecture that is not supported: its decoder has {feature}")
    if "tie_word_embeddings" not in entries:  # transformers 4 asked the decoder; 5 would tie InternVL's missing head
        config.tie_word_embeddings = getattr(config.text_config, "tie_word_embeddings", config.tie_word_embeddings)
    return config


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def check_kind(name: str, entries: dict[str, Any]) -> None:
    model_type = entries.get("model_type")
    if model_type == "internvl_chat":
        twin = Path(name).name if "InternVL" in name else "InternVL3-2B"
        raise ValueError(f"{name} needs remote code: use its -hf checkpoint, such as OpenGVLab/{twin}-hf")
    if model_type not in families.BY_MODEL_TYPE:
        found = f"is of type {model_type}" if model_type else "has no config.json that names a model type"
        raise ValueError(f"{name} {found}: {SUPPORTED}")
    if entries.get("quantization_config"):
        raise ValueError(f"{name} is quantized, which is not supported: use the model that it was made from")


def unsupported_feature(decoder: Any) -> str | None:
    """What our attention lacks, and the short question of stock_check.py might not show."""
    window = decoder.sliding_window if hasattr(type(decoder), "sliding_window") else None
    kinds = set(getattr(decoder, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    others = kinds - {"full_attention", "sliding_attention"}
    if others:
        return f"layers of type {', '.join(sorted(others))}"
    if "sliding_attention" in kinds and window and window < decoder.max_position_embeddings:
        return f"a sliding window of {window} tokens"
    if getattr(decoder, "attn_logit_softcapping", None):
        return "a cap on its attention scores"
    if (getattr(decoder, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "rotary frequencies that change with the length (longrope)"
    return None


def load_model(name: str, merge: bool = True) -> Any:
    """On the CPU and in its files' own precision, mapped from them. A run's checkpoint is read, by every rank.

    Without `merge`, that checkpoint's adapters stay apart from their layers: in bf16, W + BA rounds a small BA away.
    """
    source = sources.resolve(name)
    config = load_config(name)
    try:
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            source.base, config=config, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
        )
    except SafetensorError as error:
        raise OSError(f"a weights file of {source.base} is damaged ({error}): copy or download it again") from error
    check_weights(source.base, report)
    if any(parameter.endswith(".sinks") for parameter, _ in model.named_parameters()):  # no config tells of these
        raise OSError(f"{name} has an architecture that is not supported: its decoder has attention sinks")
    for checkpoint in source.checkpoints:
        from internals.trained import apply_checkpoint  # here, because checkpoint.py is built on this file

        apply_checkpoint(model, checkpoint, merge or checkpoint != source.checkpoints[-1])
    return model


def check_weights(name: str, report: dict[str, Any]) -> None:
    """transformers leaves random whatever it does not find. A tied head is not in its report."""
    faults = []
    if report["missing_keys"]:
        faults.append(f"lacks {listed(report['missing_keys'])}")
    if report["mismatched_keys"]:
        faults.append(f"has other shapes than its config gives for {listed(k for k, *_ in report['mismatched_keys'])}")
    if faults and report["unexpected_keys"]:
        faults.append(f"has names that the model does not know: {listed(report['unexpected_keys'])}")
    if faults:
        raise OSError(f"{name} {'; and it '.join(faults)}. Save the whole model again, with save_pretrained()")


def listed(weights: Iterable[str]) -> str:
    names = sorted(weights)
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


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
    rotary = getattr(model.get_decoder(), "rotary_emb", None)
    if rotary and getattr(rotary, "rope_type", "") == "dynamic":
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
    logging.getLogger("transformers.modeling_utils").addFilter(is_not_about_the_hook)
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable  # in 5.17
    enable({"use_reentrant": False, **options})
    model.disable_input_require_grads()  # a hook that only reentrant checkpoints need
    for block in blocks(model):
        block.training = True  # a block recomputes only in training mode; its children stay in eval mode


def is_not_about_the_hook(record: logging.LogRecord) -> bool:
    """transformers warns that it cannot put that hook on Qwen3-VL's tower, and so would seem to lose its gradient."""
    return "does not expose input embeddings" not in record.getMessage()
