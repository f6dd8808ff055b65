"""A transformers vision-language model as a policy: prompts in, log-probs of completions out.

This is the only file that knows model families. It builds embeddings and positions itself and calls the text decoder
directly, because the stock forward would repeat the prompt for every completion, take a sampled image token for an
image, and keep position offsets from one batch to the next.
"""

import hashlib
import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from cpu_linear import CpuLinear

FAMILIES = ("qwen2_5_vl", "internvl", "idefics3", "smolvlm")  # SmolVLM's checkpoints have either of the last two types
DEFAULT_MAX_PIXELS = 512 * 512
LOGIT_CHUNK = 256  # tokens whose logits exist at one time
FEATURE_CACHE_BYTES = 2**28  # for a frozen tower's outputs

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]  # layer, query, key, value, scale -> [B, heads, L, d]


@dataclass(frozen=True, eq=False)
class Picture:
    digest: bytes  # equal images go through the tower once
    ids: list[int]  # its placeholder tokens, with the family's markers around them
    inputs: dict[str, Tensor]  # what the tower takes


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Tensor  # [P]
    positions: Tensor  # [axes, P]: Qwen has three axes (time, height, width), the others one
    pictures: list[Picture]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def next_position(self) -> int:
        """Where the completion starts. On Qwen this is below len(self): an image spans only its longer side."""
        return int(self.positions.max()) + 1


class Processor:
    """Text and images to a Prompt, and tokens back to text. Needs no weights."""

    def __init__(self, name: str, max_pixels: int | None = None) -> None:
        self.config = load_config(name)
        self.stock = transformers.AutoProcessor.from_pretrained(name)
        self.tokenizer = self.stock.tokenizer
        self.context: int = self.config.text_config.max_position_embeddings
        # A model exported by train.py remembers the image size it was trained on.
        self.max_pixels: int = max_pixels or getattr(self.config, "cr3_max_pixels", DEFAULT_MAX_PIXELS)
        self.image_tokens = bound_images(self.stock, self.config, self.max_pixels)
        added = set(self.tokenizer.get_added_vocab()) - {"<think>", "</think>", "<answer>", "</answer>"}
        self.control_tokens = sorted(token for token in added if len(token.strip()) > 1)

    def picture(self, image: Image.Image) -> Picture:
        digest = hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()
        if self.config.model_type == "qwen2_5_vl":  # keeps the aspect ratio, so a thin strip could overrun the bound
            most = min(self.image_tokens, 200)
            image = image.resize((min(image.width, image.height * most), min(image.height, image.width * most)))
        out = self.stock(text=[self.stock.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt")
        inputs = {key: out[key] for key in ("pixel_values", "image_grid_thw") if key in out}
        inputs["pixel_values"] = inputs["pixel_values"].flatten(0, int(out["pixel_values"].ndim == 5))  # tiles first
        return Picture(digest, out["input_ids"][0].tolist(), inputs)

    def prompt(self, parts: Sequence[str | Image.Image]) -> Prompt:
        """One user turn, with text and images in the order given."""
        pictures = [self.picture(part) for part in parts if not isinstance(part, str)]
        content = [{"type": "text", "text": self.escape(p)} if isinstance(p, str) else {"type": "image"} for p in parts]
        text = self.stock.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        ids: list[int] = []
        waiting = iter(pictures)
        for token in self.tokenizer.encode(text):
            ids += next(waiting).ids if token == self.config.image_token_id else [token]
        return Prompt(torch.tensor(ids), self.positions(ids, pictures), pictures)

    def positions(self, ids: list[int], pictures: list[Picture]) -> Tensor:
        """[axes, P]. On Qwen, text counts up on all three axes and an image's tokens lie on a grid."""
        if self.config.model_type != "qwen2_5_vl":
            return torch.arange(len(ids))[None]
        merge, waiting = self.config.vision_config.spatial_merge_size, iter(pictures)
        spans: list[Tensor] = []
        for is_image, run in itertools.groupby(ids, lambda token: token == self.config.image_token_id):
            if is_image:
                _, height, width = (next(waiting).inputs["image_grid_thw"][0] // merge).tolist()
                span = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width)).T
            else:
                span = torch.arange(len(list(run))).expand(3, -1)
            spans.append(span + (spans[-1].max() + 1 if spans else 0))
        return torch.cat(spans, 1)

    def escape(self, text: str) -> str:
        """Break control tokens such as <image> with a zero-width space, so that they are read as text."""
        for token in self.control_tokens:
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        return text

    def reply(self, text: str) -> list[int]:
        """The tokens of a whole assistant turn, as a supervised target."""
        lead = " " if self.config.model_type in ("idefics3", "smolvlm") else ""  # their prompt ends at "Assistant:"
        return [*self.tokenizer.encode(lead + self.escape(text), add_special_tokens=False), self.tokenizer.eos_token_id]


def load_config(name: str) -> Any:
    """The model's config, or one line that says why it cannot be used."""
    if (Path(name) / "model" / "config.json").exists():
        raise ValueError(f"{name} is a run folder: give its trained model, {Path(name) / 'model'}")
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # two lines for each retry
    try:
        family = transformers.PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    except Exception as error:  # the hub client's errors have no common base
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"cannot load {name}: check the name or folder, and the network ({reason})") from error
    if family == "internvl_chat":
        twin = f"OpenGVLab/{Path(name).name}-hf" if "InternVL" in name else "OpenGVLab/InternVL3-2B-hf"
        raise ValueError(f"{name} needs remote code: use its -hf checkpoint, such as {twin}")
    if family not in FAMILIES:
        found = f"is of type {family}" if family else "has no config.json that names a model type"
        raise ValueError(f"{name} {found}: use a Qwen2.5-VL, InternVL3 (-hf) or SmolVLM model")
    return transformers.AutoConfig.from_pretrained(name)


def bound_images(processor: Any, config: Any, max_pixels: int) -> int:
    """Set the family's own knobs so that the tower sees at most max_pixels an image. Returns the most tokens."""
    images, vision = processor.image_processor, config.vision_config
    if config.model_type == "qwen2_5_vl":
        token_side = vision.patch_size * vision.spatial_merge_size
    elif config.model_type == "internvl":
        token_side, tile = round(vision.patch_size[0] / config.downsample_ratio), vision.image_size[0]
    else:
        token_side, tile = vision.patch_size * config.scale_factor, vision.image_size
    if max_pixels < 4 * token_side**2:
        raise ValueError(f"--max-pixels {max_pixels} is too few: it is an area, and at least {4 * token_side**2} here")
    if config.model_type == "qwen2_5_vl":
        images.size = {"shortest_edge": min(4 * token_side**2, max_pixels // 4), "longest_edge": max_pixels}
        return max_pixels // token_side**2
    side = min(tile, math.isqrt(max_pixels) // token_side * token_side)  # below one tile, the tile shrinks
    tiles = max(1, max_pixels // tile**2 - 1)  # an image cut into tiles also gets a thumbnail
    if config.model_type == "internvl":
        images.size, images.max_patches = {"height": side, "width": side}, min(tiles, 12)
        processor.image_seq_length = (side // token_side) ** 2
    else:
        across = min(math.isqrt(tiles), 4)
        images.size, images.max_image_size = {"longest_edge": across * side}, {"longest_edge": side}
        images.do_image_splitting, processor.image_seq_len = across > 1, (side // token_side) ** 2
    return max_pixels // token_side**2


class Policy(nn.Module):
    """The model behind one forward(), which is what FSDP wraps."""

    def __init__(self, model: Any, processor: Processor, freeze_vision: bool = False, recompute: bool = False) -> None:
        super().__init__()
        self.model, self.processor, self.frozen_vision = model.eval(), processor, freeze_vision  # eval: no dropout
        self.temperature = 1.0
        self.features: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest: see frozen_tower, Learner.encode
        self.filler = processor.prompt([Image.new("RGB", (32, 32), "white")])  # for a rank with nothing to do
        stops = model.generation_config.eos_token_id  # the only thing read from it: its sampling is nearly greedy
        self.stops = {processor.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None}
        model.config.cr3_max_pixels = processor.max_pixels
        model.set_attn_implementation({"text_config": "cr3"})
        assert model.get_decoder().config._attn_implementation == "cr3"
        if getattr(rotary := model.get_decoder().rotary_emb, "rope_type", "") == "dynamic":
            rotary.rope_type = "default"  # equal within the context, which we never pass; its check stalls every token
        for layer in nn.ModuleList([*self.blocks(), model.lm_head]).modules():
            if type(layer) is nn.Linear:
                layer.__class__ = CpuLinear
        if model.config.model_type in ("idefics3", "smolvlm"):  # transposed patches would cost every block two copies
            model.get_encoder("image").embeddings.register_forward_hook(lambda _, __, patches: patches.contiguous())
        if recompute:
            recompute_blocks(model)
        for parameter in self.vision_parameters():
            parameter.requires_grad_(not freeze_vision)

    @property
    def device(self) -> torch.device:
        return self.model.lm_head.weight.device

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def vision_parameters(self) -> set[nn.Parameter]:
        """The tower and its projector: everything but the decoder and the head."""
        return set(self.parameters()) - {*self.model.get_decoder().parameters(), self.model.lm_head.weight}

    def text(self, tokens: Sequence[int]) -> str:
        """A completion as the rewards read it: without its stop token."""
        return self.processor.tokenizer.decode([token for token in tokens if token not in self.stops])

    def tower(self, pictures: Sequence[Picture]) -> Sequence[Tensor]:
        """One [tokens, D] a picture, from a single call."""
        inputs = {key: torch.cat([p.inputs[key] for p in pictures]).to(self.device) for key in pictures[0].inputs}
        if self.model.config.model_type in ("idefics3", "smolvlm"):
            inputs["pixel_values"] = inputs["pixel_values"][None]
        features = torch.cat(list(self.model.model.get_image_features(**inputs).pooler_output))
        return features.split([picture.ids.count(self.model.config.image_token_id) for picture in pictures])

    @torch.no_grad()
    def frozen_tower(self, picture: Picture) -> Tensor:
        """Cached, and one picture a call, so that the result does not depend on what the cache held."""
        if picture.digest not in self.features:
            self.features[picture.digest] = self.tower([picture])[0]
            while len(self.features) > 1 and sum(f.nbytes for f in self.features.values()) > FEATURE_CACHE_BYTES:
                self.features.popitem(last=False)
        self.features.move_to_end(picture.digest)
        return self.features[picture.digest]

    def embed(self, ids: Tensor, is_image: Tensor, pictures: Sequence[Picture]) -> Tensor:
        """[L] -> [L, D], with the pictures' features, in order, where is_image is true."""
        embeddings = self.model.get_input_embeddings()(ids.to(self.device))
        # Sharded ranks must all call the tower, so a row without images runs the filler's, at zero weight.
        distinct = {picture.digest: picture for picture in pictures or self.filler.pictures}
        if self.frozen_vision:
            features = {digest: self.frozen_tower(picture) for digest, picture in distinct.items()}
        elif distinct.keys() <= self.features.keys():
            features = {digest: self.features[digest] for digest in distinct}
        else:
            features = dict(zip(distinct, self.tower(list(distinct.values())), strict=True))
        if not pictures:
            return embeddings + 0 * features.popitem()[1].sum()
        merged = torch.cat([features[picture.digest] for picture in pictures]).to(embeddings.dtype)
        return embeddings.masked_scatter(is_image.to(self.device)[:, None], merged)

    def decoder(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[B, L, D] and [axes, B, L] -> hidden states [B, L, D]. `attend` decides who sees whom."""
        positions = positions[0] if len(positions) == 1 else positions
        output = self.model.get_decoder()(
            inputs_embeds=embeddings, position_ids=positions, use_cache=False, attend=attend
        )
        return output.last_hidden_state

    def log_probs(self, hidden: Tensor) -> Tensor:
        """[n, D] -> [n, vocabulary]. Sampling and training both end here, so they use one distribution."""
        logits = self.model.lm_head(hidden).float()
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def run_row(self, groups: dict[Prompt, list[tuple[int, ...]]], attend: Attend | None = None) -> Tensor:
        """Hidden states [L, D] of one row without padding: a prompt, its completions, the next prompt, and so on."""
        ids, positions, is_image = [], [], []
        for prompt, completions in groups.items():
            ids.append(prompt.ids)
            positions.append(prompt.positions)
            is_image.append(prompt.ids == self.model.config.image_token_id)
            for tokens in completions:  # each one continues the prompt, so its positions restart there
                ids.append(torch.tensor(tokens))
                positions.append(prompt.next_position + torch.arange(len(tokens)).expand(len(prompt.positions), -1))
                is_image.append(torch.zeros(len(tokens), dtype=torch.bool))  # even if it sampled an image token
        embeddings = self.embed(torch.cat(ids), torch.cat(is_image), [p for prompt in groups for p in prompt.pictures])
        layout = [[len(prompt), *map(len, completions)] for prompt, completions in groups.items()]
        attend = attend or partial(shared_prompt_attention, layout)
        return self.decoder(embeddings[None], torch.cat(positions, 1)[:, None].to(self.device), attend)[0]

    def forward(self, prompts: Sequence[Prompt], completions: Sequence[Sequence[int]]) -> Tensor:
        """Log-probs [N, T] of completion i after prompt i, padded with 0. A repeated prompt or pair is run once."""
        pairs = [(prompt, tuple(tokens)) for prompt, tokens in zip(prompts, completions, strict=True)]
        groups: dict[Prompt, list[tuple[int, ...]]] = {}
        for prompt, tokens in dict.fromkeys(pairs):
            groups.setdefault(prompt, []).append(tokens)
        # A token is predicted by the one before it. For a completion's first token, that is the prompt's last.
        predictors, end = {}, 0
        for prompt, group in groups.items():
            end += len(prompt)
            last_of_prompt = end - 1
            for tokens in group:
                predictors[prompt, tokens] = [last_of_prompt, *range(end, end + len(tokens) - 1)]
                end += len(tokens)
        index = torch.tensor([i for indices in predictors.values() for i in indices], device=self.device)
        targets = torch.tensor([token for _, tokens in predictors for token in tokens], device=self.device)
        hidden = self.run_row(groups).index_select(0, index)
        # Kept logits would outweigh the model, so the backward pass recomputes them, but for the chunk it starts with.
        *chunks, last = zip(hidden.split(LOGIT_CHUNK), targets.split(LOGIT_CHUNK), strict=True)
        logp = torch.cat([*(checkpoint(self.pick, *chunk, use_reentrant=False) for chunk in chunks), self.pick(*last)])
        by_pair = dict(zip(predictors, logp.split([len(tokens) for _, tokens in predictors]), strict=True))
        return pad_sequence([by_pair[pair] for pair in pairs], batch_first=True)

    def pick(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The log-probs of these tokens."""
        return self.log_probs(hidden).gather(1, tokens[:, None])[:, 0]


def recompute_blocks(model: Any, **options: Any) -> None:
    """Have each block of a model, or of its tower, keep only its input. The options are checkpoint()'s."""
    model.activation_checkpointing_enable({"use_reentrant": False, **options})
    model.disable_input_require_grads()  # a hook that only reentrant checkpoints need
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.training = True  # a block recomputes only in training mode; its children stay in eval mode


def shared_prompt_attention(
    layout: list[list[int]], layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Causal attention in which a completion sees its prompt and itself. `layout` has each group's lengths.

    No mask over the whole row is built, so the cost is linear in G. Prior art: Prefix Grouper, arXiv 2506.05433.
    """
    lengths = [length for group in layout for length in group]
    pieces = zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    attention = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    outputs = []
    for group in layout:
        q, prompt_k, prompt_v = next(pieces)  # each [1, heads, length, d]
        outputs.append(attention(q, prompt_k, prompt_v, is_causal=True))
        for q, k, v in itertools.islice(pieces, len(group) - 1):
            k, v = torch.cat([prompt_k, k], 2), torch.cat([prompt_v, v], 2)
            outputs.append(attention(q, k, v, causal_lower_right(q.shape[2], k.shape[2])))
    return torch.cat(outputs, 2)


def delegate_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What each decoder layer calls in place of its stock attention."""
    return attend(module.layer_idx, query, key, value, scaling).transpose(1, 2), None


transformers.AttentionInterface.register("cr3", delegate_attention)


def load_policy(name: str, processor: Processor, freeze_vision: bool = False, recompute: bool = False) -> Policy:
    """On the CPU and in the checkpoint's own precision, mapped from its files. fsdp.place() casts and moves it."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="auto")
    return Policy(model, processor, freeze_vision, recompute)
