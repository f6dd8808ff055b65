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
from policy import Stats, token_stats

LOGIT_CHUNK = 256  # tokens whose logits exist at one time


class FastPolicy(Network):
    graphs: Graphs | None = None

    def forward(self, prompts: Sequence[Prompt], completions: Sequence[list[int]], temperature: float = 1.0) -> Stats:
        packing = Packing(prompts, completions, self.device)  # one sequence, in which a repeated prompt stands once
        hidden = self.run_sequence(packing.groups)  # [L, D]
        hidden = hidden.index_select(0, packing.predictors)  # a token is predicted from the one before it

        # Kept logits would outweigh the model, so the backward pass recomputes them. It starts with the last chunk.
        *chunks, last = zip(hidden.split(LOGIT_CHUNK), packing.targets.split(LOGIT_CHUNK), strict=True)
        parts = [checkpoint(self.chunk_stats, *chunk, temperature, use_reentrant=False) for chunk in chunks]
        parts.append(self.chunk_stats(*last, temperature))
        return {name: packing.unpack(torch.cat([part[name] for part in parts])) for name in parts[0]}

    def chunk_stats(self, hidden: Tensor, tokens: Tensor, temperature: float) -> Stats:
        """[n, D] and [n] -> each [n]."""
        return token_stats(self.model.lm_head(hidden), tokens, temperature)

    def start(self, prompts: Sequence[Prompt], group_size: int) -> SharedLanes | Bundles:
        if kernels.for_gpu(self.device):
            return Bundles(self, prompts, group_size, self.graphs)
        return SharedLanes(self, prompts, group_size)
