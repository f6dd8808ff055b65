"""A control, for --reward tools/random_reward.py:reward. What a model gains from it, it gains with no signal."""

import random
from typing import Any

from rewards import format_reward

COIN = random.Random(0)


def reward(completion: str, row: dict[str, Any]) -> dict[str, float]:
    """Eq. 3, with a coin in place of the accuracy. The true accuracy is still logged."""
    return {"reward": COIN.randint(0, 1) + format_reward(completion)}
