"""Groups as one sequence without padding: a prompt, its completions, the next prompt, and so on."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cr3.fast.families import BY_MODEL_TYPE
from cr3.fast.features import Picture
from cr3.model.prompts import Prompt

Tokens = tuple[int, ...]
Groups = dict[Prompt, list[Tokens]]  # each prompt's completions
Pair = tuple[Prompt, Tokens]


@dataclass(frozen=True)
class Parts:
    """What the stock forward would work out of a prompt."""

    pictures: list[Picture]
    positions: Tensor  # [axes, P]: Qwen has three axes (time, height, width), the others one

    @property
    def next_position(self) -> Tensor:
        """[axes]: where a completion starts. On Qwen this is below P: an image spans only its longer side."""
        return (self.positions.max() + 1).expand(len(self.positions))


KNOWN: weakref.WeakKeyDictionary[Prompt, Parts] = weakref.WeakKeyDictionary()


def parts_of(prompt: Prompt, config: Any) -> Parts:
    if prompt not in KNOWN:
        family = BY_MODEL_TYPE[config.model_type]
        found = family.pictures(config, prompt.inputs) if "pixel_values" in prompt.inputs else []
        positions = family.positions(config, prompt.ids.tolist(), [inputs for inputs, _ in found])
        KNOWN[prompt] = Parts([Picture(inputs, tokens) for inputs, tokens in found], positions)
    return KNOWN[prompt]


@dataclass(frozen=True)
class PackedSequence:
    ids: Tensor  # [L]
    positions: Tensor  # [axes, L]
    is_image: Tensor  # [L]
    pictures: list[Picture]
    layout: list[list[int]]  # for each group: the prompt's length, then its completions'


def pack_sequence(groups: Groups, config: Any) -> PackedSequence:
    ids = []
    positions = []
    is_image = []
    pictures = []
    layout = []
    for prompt, completions in groups.items():
        parts = parts_of(prompt, config)
        ids.append(prompt.ids)
        positions.append(parts.positions)
        is_image.append(prompt.ids == config.image_token_id)
        pictures += parts.pictures
        for tokens in completions:
            ids.append(torch.tensor(tokens))
            positions.append(parts.next_position[:, None] + torch.arange(len(tokens)))  # each starts after the prompt
            is_image.append(torch.zeros(len(tokens), dtype=torch.bool))  # even if it sampled an image token
        layout.append([len(prompt), *map(len, completions)])
    return PackedSequence(torch.cat(ids), torch.cat(positions, 1), torch.cat(is_image), pictures, layout)


class Packing:
    """Where N completions lie in their sequence. A repeated prompt, or a repeated completion of it, is there once."""

    def __init__(self, prompts: Sequence[Prompt], completions: Sequence[Sequence[int]], device: torch.device) -> None:
        self.asked: list[Pair] = list(zip(prompts, map(tuple, completions), strict=True))
        self.groups: Groups = {}
        for prompt, tokens in dict.fromkeys(self.asked):
            self.groups.setdefault(prompt, []).append(tokens)

        self.packed: list[Pair] = []
        targets: list[int] = []
        predictors: list[int] = []
        end = 0
        for prompt, group in self.groups.items():
            end += len(prompt)
            last_of_prompt = end - 1
            for tokens in group:
                self.packed.append((prompt, tokens))
                targets += tokens
                predictors += [last_of_prompt, *range(end, end + len(tokens) - 1)]
                end += len(tokens)
        self.targets = torch.tensor(targets).to(device, non_blocking=True)  # [n]: the completions' tokens
        self.predictors = torch.tensor(predictors).to(device, non_blocking=True)  # [n]: where the token before each is

    def unpack(self, values: Tensor) -> Tensor:
        """A value for each target, [n] -> [N, T], in the order asked and padded with 0."""
        lengths = [len(tokens) for _, tokens in self.packed]
        by_pair = dict(zip(self.packed, values.split(lengths), strict=True))
        return pad_sequence([by_pair[pair] for pair in self.asked], batch_first=True)
