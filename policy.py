"""The policy, π in the paper: prompts in, log-probs of completions out.

It is a transformers vision-language model. The *tower* turns a picture into embeddings, which stand in the prompt among
those of its words. The *decoder* turns embeddings into hidden states, and the *head* turns those into log-probs.

A Prompt is a question as the model takes it: token ids, their positions, and its pictures (images prepared for the
tower). `policy.processor.prompt(parts)` makes one. We call the decoder ourselves, because the stock forward would
repeat the prompt for every completion, and take a sampled image token for an image.

N counts completions, T their tokens, L the tokens of a sequence, and D the model's width.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from internals import kernels, loading
from internals.attention import Attend, delegate_attention, shared_prompt_attention  # noqa: F401
from internals.families import FAMILIES, bound_images  # noqa: F401
from internals.frozen_tower import cached_features
from internals.loading import load_config, recompute_blocks  # noqa: F401
from internals.packing import Groups, Packing, pack_sequence
from internals.prompts import DEFAULT_MAX_PIXELS, Picture, Processor, Prompt, distinct  # noqa: F401

LOGIT_CHUNK = 256  # tokens whose logits exist at one time
FEATURE_CACHE_BYTES = 2**28  # for a frozen tower's outputs


class Policy(nn.Module):
    def __init__(self, model: Any, processor: Processor, freeze_vision: bool = False, recompute: bool = False) -> None:
        super().__init__()
        self.model = model.eval()  # no dropout: sampling and training must see the same model
        self.processor = processor
        self.temperature = 1.0
        self.stops = loading.stop_tokens(model, processor.tokenizer)  # a completion ends with any of these
        self.frozen_vision = freeze_vision
        self.features: OrderedDict[bytes, Tensor] = OrderedDict()  # outputs of the tower that are kept, by digest
        self.filler = processor.prompt([Image.new("RGB", (32, 32), "white")])  # for a rank with nothing to do
        loading.adapt(model, processor.max_pixels)
        if recompute:
            recompute_blocks(model)
        for parameter in self.vision_parameters():
            parameter.requires_grad_(not freeze_vision)

    # Log-probs

    def forward(self, prompts: Sequence[Prompt], completions: Sequence[Sequence[int]]) -> Tensor:
        """log π(o_i,t | q, o_i,<t) of Eq. 2, for completion i after prompt i. [N, T], padded with 0."""
        packing = Packing(prompts, completions, self.device)  # one sequence, in which a repeated prompt stands once
        hidden = self.run_sequence(packing.groups)  # [L, D]
        hidden = hidden.index_select(0, packing.predictors)  # a token is predicted from the one before it
        logp = self.pick_in_chunks(hidden, packing.targets)
        return packing.unpack(logp)

    def next_log_probs(self, prompt: Prompt, tokens: Sequence[int]) -> Tensor:
        """log π(· | q, o_<t): every token's log-prob after the prompt and these tokens. [1, vocabulary]."""
        completions = [tuple(tokens)] if tokens else []
        hidden = self.run_sequence({prompt: completions})
        return self.log_probs(hidden[-1:])

    def log_probs(self, hidden: Tensor) -> Tensor:
        """[n, D] -> [n, vocabulary]. Sampling and training both end here, so they use one distribution."""
        logits = self.model.lm_head(hidden).float()
        if self.temperature != 1:
            logits = logits / self.temperature
        return logits.log_softmax(-1)

    def pick(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The log-probs of these tokens. [n, D] and [n] -> [n]."""
        return self.log_probs(hidden).gather(1, tokens[:, None])[:, 0]

    def pick_in_chunks(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """pick(), in less memory. Kept logits would outweigh the model, so the backward pass recomputes them."""
        *chunks, last = zip(hidden.split(LOGIT_CHUNK), tokens.split(LOGIT_CHUNK), strict=True)
        picked = [checkpoint(self.pick, *chunk, use_reentrant=False) for chunk in chunks]
        picked.append(self.pick(*last))  # the backward pass starts with this one
        return torch.cat(picked)

    def text(self, tokens: Sequence[int]) -> str:
        """A completion as the rewards read it: without its stop token."""
        said = [token for token in tokens if token not in self.stops]
        return self.processor.decode(said)

    # Hidden states

    def run_sequence(self, groups: Groups, attend: Attend | None = None) -> Tensor:
        """Hidden states [L, D] of a prompt, its completions, the next prompt, and so on.

        A completion sees its prompt and its own past, just as if it had been run alone.
        """
        sequence = pack_sequence(groups, self.model.config.image_token_id)
        embeddings = self.embed(sequence.ids, sequence.is_image, sequence.pictures)
        positions = sequence.positions.to(self.device)
        attend = attend or kernels.packed_attention(sequence.layout, self.device)
        return self.decoder(embeddings[None], positions[:, None], attend)[0]

    run_row = run_sequence  # an older name, which programs may still use

    def decoder(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[B, L, D] and [axes, B, L] -> hidden states [B, L, D]. `attend` decides who sees whom."""
        if len(positions) == 1:
            positions = positions[0]
        decoder = self.model.get_decoder()
        inputs = self.processor.family.decoder_arguments(self.model.config, embeddings)
        output = decoder(**inputs, position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state

    def embed(self, ids: Tensor, is_image: Tensor, pictures: Sequence[Picture]) -> Tensor:
        """[L] -> [L, D], with the pictures' features, in order, where is_image is true."""
        embeddings = self.model.get_input_embeddings()(ids.to(self.device))
        if not pictures:  # sharded ranks must all call the tower, so run it to no effect
            return embeddings + 0 * self.features_of(self.filler.pictures).sum()
        features = self.features_of(pictures).to(embeddings.dtype)
        extra = features.shape[1] - embeddings.shape[1]  # 0 but on Qwen3-VL, which has features for deeper layers too
        embeddings = nn.functional.pad(embeddings, (0, extra))
        return embeddings.masked_scatter(is_image.to(self.device)[:, None], features)

    # The vision tower

    def features_of(self, pictures: Sequence[Picture]) -> Tensor:
        """[image tokens, D], picture after picture. Equal ones go through the tower once, and kept ones not at all."""
        needed = distinct(pictures)
        digests = [picture.digest for picture in needed]
        outputs: Sequence[Tensor]
        if self.frozen_vision:
            outputs = cached_features(self, needed, FEATURE_CACHE_BYTES)
        elif self.features.keys() >= set(digests):  # Learner.encode() has run them
            outputs = [self.features[digest] for digest in digests]
        else:
            outputs = self.tower(needed)
        by_digest = dict(zip(digests, outputs, strict=True))
        return torch.cat([by_digest[picture.digest] for picture in pictures])

    def tower(self, pictures: Sequence[Picture]) -> Sequence[Tensor]:
        """One [image tokens, D] a picture, from a single call."""
        inputs = {}
        for key in pictures[0].inputs:
            inputs[key] = torch.cat([picture.inputs[key] for picture in pictures]).to(self.device)
        output = self.model.model.get_image_features(**self.processor.family.tower_arguments(inputs))
        features = self.processor.family.features(output)
        lengths = [picture.ids.count(self.model.config.image_token_id) for picture in pictures]
        return features.split(lengths)

    def frozen_tower(self, picture: Picture) -> Tensor:
        return cached_features(self, [picture], FEATURE_CACHE_BYTES)[0]

    # The model's parts

    @property
    def device(self) -> torch.device:
        return self.model.lm_head.weight.device

    def blocks(self) -> list[nn.Module]:
        return loading.blocks(self.model)

    def vision_parameters(self) -> set[nn.Parameter]:
        """The tower and its projector: everything but the decoder and the head."""
        text_parameters = {*self.model.get_decoder().parameters(), self.model.lm_head.weight}
        return set(self.parameters()) - text_parameters


def load_policy(
    name: str, processor: Processor, freeze_vision: bool = False, recompute: bool = False, merge: bool = True
) -> Policy:
    """On the CPU and in its files' own precision. fsdp.place() casts and moves it. `merge` is for LoRA checkpoints."""
    return Policy(loading.load_model(name, merge), processor, freeze_vision, recompute)
