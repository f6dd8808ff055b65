"""A model's tower and decoder, called apart, so that we choose what the decoder's tokens see.

L counts the tokens of a packed sequence, and D is the model's width.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from cr3.fast import kernels
from cr3.fast.families import BY_MODEL_TYPE
from cr3.fast.features import Features, Picture
from cr3.fast.gpu.attention import Attend
from cr3.fast.packing import Groups, pack_sequence, parts_of
from cr3.model.prompts import Processor
from policy import Policy


def delegate_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What each decoder layer calls in place of its stock attention."""
    output = attend(module.layer_idx, query, key, value, scaling)
    return output.transpose(1, 2), None


transformers.AttentionInterface.register("cr3", delegate_attention)


class Network(Policy):
    def __init__(self, model: Any, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        """This changes the model: each call of its decoder then needs `attend=`."""
        super().__init__(model, processor, device, dtype)
        self.family = BY_MODEL_TYPE[model.config.model_type]
        self.features = Features(frozen=False)
        self.blank = parts_of(processor.prompt([Image.new("RGB", (32, 32), "white")]), model.config).pictures
        model.set_attn_implementation({"text_config": "cr3"})
        rotary = getattr(model.get_decoder(), "rotary_emb", None)
        if rotary and getattr(rotary, "rope_type", "") == "dynamic":
            rotary.rope_type = "default"  # equal within the context, which we never pass; its check stalls every token
        self.family.adapt(model)
        kernels.install(model, device)

    def run_sequence(self, groups: Groups, attend: Attend | None = None) -> Tensor:
        """Hidden states [L, D] of a prompt, its completions, the next prompt, and so on.

        A completion sees its prompt and its own past, just as if it had been run alone.
        """
        sequence = pack_sequence(groups, self.model.config)
        embeddings = self.embed(sequence.ids, sequence.is_image, sequence.pictures)
        positions = sequence.positions.to(self.device)
        attend = attend or kernels.packed_attention(sequence.layout, self.device)
        return self.decoder(embeddings[None], positions[:, None], attend)[0]

    def decoder(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[B, L, D] and [axes, B, L] -> hidden states [B, L, D]. `attend` decides who sees whom."""
        if len(positions) == 1:
            positions = positions[0]
        decoder = self.model.get_decoder()
        inputs = self.family.decoder_arguments(self.model.config, embeddings)
        output = decoder(**inputs, position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state

    def embed(self, ids: Tensor, is_image: Tensor, pictures: Sequence[Picture]) -> Tensor:
        """[L] -> [L, D], with the pictures' features, in order, where is_image is true."""
        embeddings = self.model.get_input_embeddings()(ids.to(self.device))
        if not pictures:  # sharded ranks must all call the tower, so run it to no effect
            return embeddings + 0 * self.features.of(self.blank, self).sum()
        features = self.features.of(pictures, self).to(embeddings.dtype)
        extra = features.shape[1] - embeddings.shape[1]  # 0 but on Qwen3-VL, which has features for deeper layers too
        embeddings = F.pad(embeddings, (0, extra))
        return embeddings.masked_scatter(is_image.to(self.device)[:, None], features)

    def tower(self, pictures: Sequence[Picture]) -> Sequence[Tensor]:
        """One [image tokens, D] a picture, from a single call."""
        inputs = {}
        for key in pictures[0].inputs:
            inputs[key] = torch.cat([picture.inputs[key].to(self.device, non_blocking=True) for picture in pictures])
        output = self.model.model.get_image_features(**self.family.tower_arguments(inputs))
        return self.family.features(output).split([picture.tokens for picture in pictures])
