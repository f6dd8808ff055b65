"""The CPU's routes to a linear layer."""

import pytest
import torch

from cr3.fast import cpu_linear


@pytest.mark.parametrize("convolve", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (12, 1), (2, 300)])
def test_a_cpus_faster_products_are_the_plain_one(monkeypatch, convolve, shape):
    monkeypatch.setattr(cpu_linear, "CONVOLVE", convolve)
    layer, x = cpu_linear.CpuLinear(48, 40), torch.randn(*shape, 48, requires_grad=True)
    plain, upstream = x @ layer.weight.T + layer.bias, torch.randn(*shape, 40)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), plain)
    ours, theirs = (torch.autograd.grad(y, [x, *layer.parameters()], upstream) for y in (layer(x), plain))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
