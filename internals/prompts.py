"""Text and images as the tokens, positions and pixels that a model takes."""

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from internals import families, sources
from internals.images import digest_pixels
from internals.loading import first_line, load_config
from tasks import System

DEFAULT_MAX_PIXELS = 512 * 512
REPLY_TAGS = {"<think>", "</think>", "<answer>", "</answer>"}  # some tokenizers add these, but they control nothing
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")  # as in "<|im_start|>assistant\n<think>\n"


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


def load_processor(name: str) -> Any:
    """The model's own processor, with its chat template from whichever file has it."""
    try:
        stock = transformers.AutoProcessor.from_pretrained(name)
    except ImportError as error:  # SmolVLM2's asks for num2words, and says how to get it
        raise ValueError(f"cannot load the processor of {name}: {' '.join(str(error).split())}") from error
    except Exception as error:  # each of its files has its own errors
        reason = first_line(error)
        raise ValueError(f"cannot load the processor of {name}: copy its base model's files in ({reason})") from error
    stock.chat_template = stock.chat_template or stock.tokenizer.chat_template
    if not stock.chat_template:
        raise ValueError(f"{name} has no chat template: copy in its base model's chat_template.jinja or .json")
    return stock


class Processor:
    """Text and images to a Prompt, and tokens back to text. It loads no parameters."""

    def __init__(self, name: str, max_pixels: int | None = None) -> None:
        self.name = name
        self.config = load_config(name)
        self.stock = load_processor(sources.resolve(name).base)
        self.tokenizer = self.stock.tokenizer
        self.context: int = self.config.text_config.max_position_embeddings
        trained_on = getattr(self.config, "cr3_max_pixels", DEFAULT_MAX_PIXELS)  # set in an export of train.py
        self.max_pixels: int = max_pixels or trained_on
        self.instruction: str | None = getattr(self.config, "cr3_instruction", None)  # an export's --instruction
        self.image_tokens = families.bound_images(self.stock, self.config, self.max_pixels)
        added = set(self.tokenizer.get_added_vocab()) - REPLY_TAGS
        self.control_tokens = sorted(token for token in added if len(token.strip()) > 1)
        self.check_template()
        opening = OPEN_THOUGHT.search(self.template_text(["?"]))
        self.opening = opening[0] if opening else ""  # a reasoning model's template writes the reply's first tag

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

    def template_text(self, parts: Sequence[str | Image.Image]) -> str:
        """What the chat template makes of these parts, which are not escaped."""
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        return self.stock.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def check_template(self) -> None:
        """A language model's template, which is often the one in tokenizer_config.json, drops images or fails."""
        advice = "copy in the chat_template.jinja or .json of its vision-language base model"
        image = Image.new("RGB", (1, 1))
        try:
            text = self.template_text(["One:", image, "Two:", image, "Which?"])
        except Exception as error:  # a template is a program
            reason = first_line(error)
            raise ValueError(f"the chat template of {self.name} cannot place an image ({reason}): {advice}") from error
        placed = self.tokenizer.encode(text).count(self.config.image_token_id)
        if placed != 2:
            raise ValueError(f"the chat template of {self.name} places {placed} of a question's 2 images: {advice}")
        if not all(words in text for words in ("One:", "Two:", "Which?")):
            raise ValueError(f"the chat template of {self.name} leaves out some of a question's text: {advice}")

    def shrunk(self, image_tokens: int) -> "Processor":
        """A copy that makes an image at most this many tokens."""
        small = copy.copy(self)
        small.stock = copy.copy(self.stock)
        small.stock.image_processor = copy.copy(self.stock.image_processor)
        small.max_pixels = min(self.max_pixels, self.max_pixels * image_tokens // self.image_tokens)
        small.image_tokens = families.bound_images(small.stock, self.config, small.max_pixels)
        return small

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
        text = text.removeprefix("<think>") if self.opening else self.family.reply_prefix + text
        tokens = self.tokenizer.encode(self.escape(text), add_special_tokens=False)
        return [*tokens, self.tokenizer.eos_token_id]

    def decode(self, tokens: Sequence[int]) -> str:
        """A reply's text. If it closes a thought that the template opened, it begins with that tag."""
        text = self.tokenizer.decode(tokens)
        if "</think>" in text and "<think>" not in text:
            return self.opening + text
        return text
