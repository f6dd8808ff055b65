"""The policy, π in the paper: prompts in, log-probs of completions out.

It is a transformers vision-language model, under its stock forward. It answers two questions:

    policy(prompts, completions)     how likely were these tokens?      The update asks this.
    policy.start(prompts, G)         which token might come next?       rollout.py asks this, a token at a time.

cr3/fast/ gives the same answers sooner, and is the default for the models that it knows. It is held to this file at
every start. So if you edit this file and the two then disagree, the run says so and uses this one, as --plain does.

N counts completions, T their tokens, P the tokens of the longest prompt, and V those of the vocabulary.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from cr3.errors import blame
from cr3.model.prompts import Processor, Prompt, padded_batch
from tasks import Question

Stats = dict[str, Tensor]  # by name, a number for each token


class Policy(nn.Module):
    def __init__(self, model: Any, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model.eval()  # no dropout: sampling and training must see the same model
        self.processor = processor
        self.device = device  # where it computes
        self.dtype = dtype  # and in what precision
        self.stops = processor.stop_tokens(model)  # a completion ends with any of these

    def prompt(self, question: Question, instruction: str | None) -> Prompt:
        """q as the model takes it: the tokens of its chat template, and the pixels of its images."""
        with blame(question.source):
            return self.processor.prompt(question.content(instruction))

    def text(self, tokens: Sequence[int]) -> str:
        """A completion as the rewards read it: without its stop token."""
        said = [token for token in tokens if token not in self.stops]
        return self.processor.decode(said)

    def forward(self, prompts: Sequence[Prompt], completions: Sequence[list[int]], temperature: float = 1.0) -> Stats:
        """token_stats() of completion i after prompt i. Each is [N, T], padded with 0.

        The logits at a token are about the next one. So a completion's last token need not be fed:

            fed         ... the prompt's last    o_1    o_2
            predicts                      o_1    o_2    o_3
        """
        fed = self.padded([tokens[:-1] for tokens in completions])  # [N, T - 1]
        targets = self.padded(completions).to(self.device)  # [N, T]
        length = targets.shape[1]

        inputs = self.stock_inputs(prompts, fed)  # [N, P + T - 1]
        logits = self.model(**inputs, use_cache=False, logits_to_keep=length).logits[:, -length:]  # [N, T, V]
        stats = token_stats(logits.flatten(0, 1), targets.flatten(), temperature)  # each [N * T]

        lengths = torch.tensor([len(tokens) for tokens in completions], device=self.device)
        is_padding = torch.arange(length, device=self.device) >= lengths[:, None]
        return {name: values.view_as(targets).masked_fill(is_padding, 0) for name, values in stats.items()}

    def logp(self, prompts: Sequence[Prompt], completions: Sequence[list[int]], temperature: float = 1.0) -> Tensor:
        """log π(o_i,t | q, o_i,<t) of Eq. 2 alone. [N, T], padded with 0."""
        return self(prompts, completions, temperature)["logp"]

    def start(self, prompts: Sequence[Prompt], group_size: int) -> Any:
        """Run the prompts, for G completions of each."""
        return Lanes(self, prompts, group_size)

    def padded(self, completions: Sequence[list[int]]) -> Tensor:
        """On the right, where no real token sees it."""
        longest = max(map(len, completions))
        rows = [tokens + [self.processor.end_of_turn] * (longest - len(tokens)) for tokens in completions]
        return torch.tensor(rows, dtype=torch.long)

    def stock_inputs(self, prompts: Sequence[Prompt], following: Tensor | None = None) -> dict[str, Tensor]:
        """The prompts, padded on the left so that they end together, and then the tokens that follow them."""
        inputs = padded_batch(prompts, following, self.processor.end_of_turn)
        inputs = dict(transformers.BatchFeature(inputs).to(device=self.device, dtype=self.dtype))
        # As generate() counts them: padding has none, and Qwen lays an image's tokens on a grid.
        inputs["position_ids"] = self.model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
        return inputs


def token_stats(logits: Tensor, tokens: Tensor, temperature: float) -> Stats:
    """All that a loss can know of each token: logits [n, V] and the tokens that were drawn [n] -> each [n].

    Eq. 2 needs only the token's log-prob. Both policies call this, so a term that you add here, such as the entropy,
    stays fast. docs/changing.md has that diff.
    """
    logp = log_probs(logits, temperature)  # [n, V]
    return {"logp": logp.gather(1, tokens[:, None])[:, 0]}


def log_probs(logits: Tensor, temperature: float) -> Tensor:
    """[..., V] -> the same. Sampling and training both end here, so they use one distribution."""
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    return logits.log_softmax(-1)


class Lanes:
    """The completions that are being sampled. A *lane* is a row of the model's cache, which holds a text so far.

    Here each of the n completions has its own. In cr3/fast/, those that are still equal may share one.
    """

    # What rollout.py reads
    logits: Tensor  # [lanes, V]: of each lane's next token
    prompt: Tensor  # [lanes]: which prompt each lane continues
    lane_of: Tensor  # [n]: each completion's lane

    seen: Tensor  # [lanes, tokens so far]: 0 on padding
    position: Tensor  # [..., lanes, 1]: of the last token

    def __init__(self, policy: Policy, prompts: Sequence[Prompt], group_size: int) -> None:
        self.model = policy.model
        self.prompt = torch.arange(len(prompts), device=policy.device)
        self.run(policy.stock_inputs(prompts))
        self.keep([index for index in range(len(prompts)) for _ in range(group_size)])  # each prompt's lane, G times

    def feed(self, token: Tensor) -> None:
        """Append a token [n] to each completion."""
        inputs = {
            "input_ids": token[:, None],
            "attention_mask": F.pad(self.seen, (0, 1), value=1),
            "position_ids": self.position + 1,
        }
        self.run(inputs | self.caches)

    def keep(self, kept: list[int]) -> None:
        """Go on with only these of the n completions."""
        rows = torch.tensor(kept, device=self.prompt.device)
        for cache in self.caches.values():
            cache.reorder_cache(rows)  # keys and values, and any recurrent layer's state
        self.seen = self.seen[rows]
        self.position = self.position[..., rows, :]
        self.logits = self.logits[rows]
        self.prompt = self.prompt[rows]
        self.lane_of = torch.arange(len(rows), device=rows.device)

    def run(self, inputs: dict[str, Any]) -> None:
        output = self.model(**inputs, use_cache=True, logits_to_keep=1)
        self.logits = output.logits[:, -1]
        self.caches = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        self.seen = inputs["attention_mask"]
        self.position = inputs["position_ids"][..., -1:]


# The one idea of cr3/fast/, which calls this in each layer. Skip it on a first reading.


def shared_prompt_attention(
    layout: list[list[int]], layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Causal attention in which a completion sees its prompt and itself. docs/grpo.md has a picture.

    Policy.forward() runs a prompt again for each of its G completions. With this, one sequence can hold the prompt
    once, and then all G. `layout` has each group's lengths: its prompt's, and then its completions'. No mask over the
    whole sequence is built, so the cost is linear in G. Prior art: Prefix Grouper, arXiv 2506.05433.
    """
    lengths = [length for group in layout for length in group]
    pieces = zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    attention = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    outputs = []
    for group in layout:
        prompt_query, prompt_key, prompt_value = next(pieces)  # each [1, heads, length, d]
        outputs.append(attention(prompt_query, prompt_key, prompt_value, is_causal=True))
        for own_query, own_key, own_value in itertools.islice(pieces, len(group) - 1):
            seen_key = torch.cat([prompt_key, own_key], 2)
            seen_value = torch.cat([prompt_value, own_value], 2)
            mask = causal_lower_right(own_query.shape[2], seen_key.shape[2])
            outputs.append(attention(own_query, seen_key, seen_value, mask))
    return torch.cat(outputs, 2)
