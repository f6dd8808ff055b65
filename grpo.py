"""GRPO on tensors: the advantage (Eq. 1) and the objective (Eq. 2).

N counts completions, T their tokens, G the completions of one question, which are its *group*.
"""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor) -> Tensor:
    """Eq. 1: how much better each completion is than its siblings. [questions, G] -> [questions, G].

    >>> group_advantages(torch.tensor([[2.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 1.0]]))
    tensor([[ 1.4997, -0.4999, -0.4999, -0.4999],
            [ 0.0000,  0.0000,  0.0000,  0.0000]])
    """
    group_size = rewards.shape[-1]
    if group_size < 2:
        raise ValueError("GRPO compares the completions of a question, so a group needs at least 2")
    rewards = rewards.float()
    centred = rewards - rewards.mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / (group_size - 1)
    advantages = centred / (variance.sqrt() + 1e-4)
    tied = (rewards == rewards[..., :1]).all(-1, keepdim=True)
    return advantages.masked_fill(tied, 0.0)  # exactly 0: the mean of equal floats can be off by a rounding error


def token_weights(lengths: Tensor) -> Tensor:
    """The two means of Eq. 2 as one weight for each token of completion i: 1 / (N |o_i|). [N] -> [N].

    Here N is the whole batch, questions x G. The loss is then a plain sum, which micro-batches and ranks can share out.

    >>> token_weights(torch.tensor([1, 4]))
    tensor([0.5000, 0.1250])
    """
    return 1 / (len(lengths) * lengths.clamp(min=1))


def grpo_loss(
    logp: Tensor,  # [N, T] log-probs of the sampled tokens under the policy being trained
    old_logp: Tensor,  # [N, T] the same under the policy that sampled them
    advantages: Tensor,  # [N], or [N, T] for one a token
    mask: Tensor,  # [N, T] true on a completion's tokens, its stop token included
    *,
    clip: float = 0.2,
    beta: float = 0.0,
    ref_logp: Tensor | None = None,  # [N, T] under the model that GRPO started from; needed when beta > 0
    weights: Tensor | None = None,  # [N] from token_weights, when these N are only part of the batch
) -> Tensor:
    """Minus Eq. 2. A ratio of 1.5 on a good completion is clipped to 1.2:

    >>> grpo_loss(torch.tensor([[0.6]]).log(), torch.tensor([[0.4]]).log(), torch.ones(1), torch.ones(1, 1))
    tensor(-1.2000)
    """
    mask = mask.bool()
    if weights is None:
        weights = token_weights(mask.sum(-1))
    advantages = for_each_token(advantages, mask)
    weights = for_each_token(weights, mask)

    log_ratio = torch.where(mask, logp - old_logp, 0.0)  # mask before exp: padding could overflow, and inf * 0 is NaN
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)
    objective = torch.minimum(ratio * advantages, clipped * advantages)
    if beta:
        if ref_logp is None:
            raise ValueError("beta > 0 needs ref_logp")
        objective = objective - beta * kl_estimate(logp, ref_logp, mask)
    return -(objective * mask * weights).sum()


def kl_estimate(logp: Tensor, ref_logp: Tensor, mask: Tensor) -> Tensor:
    """KL(policy || reference) of Eq. 2, estimated from each sampled token by e^d - d - 1, with d = log π_ref - log π.

    This is the k3 estimator: it is never negative, and its mean over the policy's tokens is the KL. All [N, T].

    >>> kl_estimate(torch.tensor([[0.25, 0.5]]).log(), torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[True, True]]))
    tensor([[0.3069, 0.0000]])
    """
    d = torch.where(mask, ref_logp - logp, 0.0)
    return d.exp() - d - 1


def for_each_token(values: Tensor, mask: Tensor) -> Tensor:
    """[N] or [N, T] -> [N, T]. Any other shape would broadcast into a loss that means something else."""
    columns = values[:, None] if values.ndim == 1 else values
    count, length = mask.shape
    if columns.ndim != 2 or columns.shape[0] not in (1, count) or columns.shape[1] not in (1, length):
        raise ValueError(
            f"give advantages and weights for each completion, [{count}], or for each token, [{count}, {length}]; "
            f"these are {list(values.shape)}"
        )
    return columns.expand(count, length)
