"""A drop-in for policy.Policy, in which a prompt runs once for its whole group, and so do its images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cr3.fast import kernels
from cr3.fast.gpu.bundles import Bundles
from cr3.fast.gpu.graphs import Graphs
from cr3.fast.lanes import SharedLanes
from cr3.fast.network import Network
from cr3.fast.packing import Packing
from cr3.model.prompts import Prompt
from policy import log_probs

LOGIT_CHUNK = 256  # tokens whose logits exist at one time


class FastPolicy(Network):
    graphs: Graphs | None = None

    def forward(self, prompts: Sequence[Prompt], completions: Sequence[list[int]], temperature: float = 1.0) -> Tensor:
        packing = Packing(prompts, completions, self.device)  # one sequence, in which a repeated prompt stands once
        hidden = self.run_sequence(packing.groups)  # [L, D]
        hidden = hidden.index_select(0, packing.predictors)  # a token is predicted from the one before it

        # Kept logits would outweigh the model, so the backward pass recomputes them. It starts with the last chunk.
        *chunks, last = zip(hidden.split(LOGIT_CHUNK), packing.targets.split(LOGIT_CHUNK), strict=True)
        picked = [checkpoint(self.pick, *chunk, temperature, use_reentrant=False) for chunk in chunks]
        picked.append(self.pick(*last, temperature))
        return packing.unpack(torch.cat(picked))

    def pick(self, hidden: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        """The log-probs of these tokens. [n, D] and [n] -> [n]."""
        return log_probs(self.model.lm_head(hidden), temperature).gather(1, tokens[:, None])[:, 0]

    def start(self, prompts: Sequence[Prompt], group_size: int) -> SharedLanes | Bundles:
        if kernels.for_gpu(self.device):
            return Bundles(self, prompts, group_size, self.graphs)
        return SharedLanes(self, prompts, group_size)
