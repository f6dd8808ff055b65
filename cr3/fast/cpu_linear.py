"""A linear layer that takes the fastest route PyTorch has on a CPU. The result is the stock one, but for rounding."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Matrix products go to Intel's MKL, which is slow on AMD's AVX-512 cores. Convolutions go to oneDNN, which is not.
CONVOLVE = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and Path("/proc/cpuinfo").exists()
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text(encoding="utf-8")
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear for a matrix x. As a convolution, x is an image one pixel wide, and its columns are the channels."""
    if not CONVOLVE:
        return F.linear(x, weight, bias)
    image = x[None, :, None].permute(0, 3, 1, 2)  # [1, in, n, 1]
    convolved = F.conv2d(image, weight[:, :, None, None], bias)  # [1, out, n, 1]
    return convolved.permute(0, 2, 3, 1).flatten(0, 2)


class CpuLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        vectors = x.flatten(0, -2)
        if 6 < len(vectors) <= 64 and not torch.is_grad_enabled():  # decoding: W @ x.T is up to twice as fast
            y = linear(self.weight, vectors).T.contiguous()
            if self.bias is not None:
                y = y + self.bias
        elif len(vectors) > 64 and self.out_features < 16384:  # the output head gains nothing
            y = linear(vectors, self.weight, self.bias)
        else:
            return super().forward(x)
        return y.unflatten(0, x.shape[:-1])
