"""Text and images as the tokens, positions and pixels that a model takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import transformers
from PIL import Image
from torch import Tensor

from internals import families
from internals.images import digest_pixels
from internals.loading import load_config
from tasks import System

DEFAULT_MAX_PIXELS = 512 * 512
REPLY_TAGS = {"<think>", "</think>", "<answer>", "</answer>"}  # some tokenizers add these, but they control nothing


@dataclass(frozen=True, eq=False)
class Picture:
    """An image, prepared for the vision tower."""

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


def pictures_of(prompts: Iterable[Prompt]) -> list[Picture]:
    return [picture for prompt in prompts for picture in prompt.pictures]


def distinct(pictures: Iterable[Picture]) -> list[Picture]:
    return list({picture.digest: picture for picture in pictures}.values())


class Processor:
    """Text and images to a Prompt, and tokens back to text. It loads no parameters."""

    def __init__(self, name: str, max_pixels: int | None = None) -> None:
        self.config = load_config(name)
        self.stock = transformers.AutoProcessor.from_pretrained(name)
        self.tokenizer = self.stock.tokenizer
        self.context: int = self.config.text_config.max_position_embeddings
        trained_on = getattr(self.config, "cr3_max_pixels", DEFAULT_MAX_PIXELS)  # set in an export of train.py
        self.max_pixels: int = max_pixels or trained_on
        self.instruction: str | None = getattr(self.config, "cr3_instruction", None)  # an export's --instruction
        self.image_tokens = families.bound_images(self.stock, self.config, self.max_pixels)
        added = set(self.tokenizer.get_added_vocab()) - REPLY_TAGS
        self.control_tokens = sorted(token for token in added if len(token.strip()) > 1)

    @property
    def family(self) -> families.Family:
        return families.BY_MODEL_TYPE[self.config.model_type]

    def prompt(self, parts: Sequence[str | Image.Image]) -> Prompt:
        """One user turn, with text and images in the order given. A System text gets a turn of its own, before it."""
        turns = []
        content = []
        pictures = []
        for part in parts:
            if isinstance(part, System):
                turns.append({"role": "system", "content": [{"type": "text", "text": self.escape(part)}]})
            elif isinstance(part, str):
                content.append({"type": "text", "text": self.escape(part)})
            else:
                content.append({"type": "image"})
                pictures.append(self.picture(part))
        turns.append({"role": "user", "content": content})
        text = self.stock.apply_chat_template(turns, add_generation_prompt=True)

        ids: list[int] = []
        waiting = iter(pictures)
        for token in self.tokenizer.encode(text):
            if token == self.config.image_token_id:
                ids += next(waiting).ids
            else:
                ids.append(token)
        return Prompt(torch.tensor(ids), self.positions(ids, pictures), pictures)

    def picture(self, image: Image.Image) -> Picture:
        fitted = self.family.fit_image(image, self.image_tokens)
        processed = self.stock(
            text=[self.stock.image_token], images=[[fitted]], add_special_tokens=False, return_tensors="pt"
        )
        pixels = processed["pixel_values"]
        if pixels.ndim == 5:  # [1, tiles, channels, height, width]
            pixels = pixels[0]
        inputs = {"pixel_values": pixels}
        if "image_grid_thw" in processed:
            inputs["image_grid_thw"] = processed["image_grid_thw"]
        return Picture(digest_pixels(image), processed["input_ids"][0].tolist(), inputs)

    def positions(self, ids: list[int], pictures: list[Picture]) -> Tensor:
        """[axes, P], for the rotary embedding."""
        return self.family.positions(self.config, ids, [picture.inputs for picture in pictures])

    def escape(self, text: str) -> str:
        """Break control tokens such as <image> with a zero-width space, so that they are read as text."""
        for token in self.control_tokens:
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        return text

    def reply(self, text: str) -> list[int]:
        """The tokens of a whole assistant turn, as a supervised target."""
        tokens = self.tokenizer.encode(self.family.reply_prefix + self.escape(text), add_special_tokens=False)
        return [*tokens, self.tokenizer.eos_token_id]
