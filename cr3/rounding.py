"""Rounding to bf16 without losing what was learnt.

A published model's weights lie exactly on bf16's grid, and training moves each by far less than the grid's gap. Rounded
to the nearest, nearly all would go back to where they began. So noise of up to half a gap is added first: a weight that
has moved a tenth of the way to its neighbour then lands there one time in ten, and on average nothing is lost.
"""

import zlib

import torch
from torch import Tensor

PIECE = 2**22  # numbers at a time, to bound the memory
GOLDEN = 2_654_435_769  # 2³² / φ. Its multiples spread evenly, and unlike a generator they are the same on any device
SHY = 0.999  # of half a gap, so that a weight which has not moved never lands elsewhere


def dithered(weights: Tensor, dtype: torch.dtype, name: str = "") -> Tensor:
    """In fp32, with that noise. The tensor's name seeds it, or else its first numbers, so all ranks draw the same."""
    noisy = weights.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    seed = zlib.crc32(name.encode() or noisy.view(-1)[:64].cpu().numpy().tobytes())
    for number, piece in enumerate(noisy.view(-1).split(PIECE)):
        places = torch.arange(len(piece), device=piece.device)
        noise = (seed + number * PIECE * GOLDEN % 2**32 + places * GOLDEN) % 2**32 / 2**32 - 0.5
        nearest = piece.to(dtype)
        neighbour = nearest.nextafter(noise.sign().to(dtype) * torch.finfo(dtype).max)  # at a power of 2, gaps differ
        piece += SHY * noise.abs() * (neighbour.float() - nearest.float()).nan_to_num(0, 0, 0)
    return noisy


def at_random(weights: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """
    >>> moved = torch.full((100_000,), 1.501)
    >>> moved.bfloat16().float().mean(), at_random(moved, torch.bfloat16, "head").float().mean()
    (tensor(1.5000), tensor(1.5010))
    """
    return weights.to(dtype) if dtype in (torch.float32, weights.dtype) else dithered(weights, dtype, name).to(dtype)
