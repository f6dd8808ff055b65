"""Whether the model can take each row, and learn its reply. What fails here would fail, or mislead, hours later."""

from collections.abc import Sequence

import torch
from torch import Tensor

import tasks
from cr3.errors import UserError, blame
from cr3.fsdp import say
from cr3.model.loading import load_model
from cr3.model.prompts import Processor
from tasks import Question

ALIKE = 0.01  # two rows of a matrix this near, for the length of a usual one, stand for the same


def check_lengths(
    questions: Sequence[Question], replies: Sequence[str], processor: Processor, instruction: str | None, limit: int
) -> None:
    """Nothing is ever cut. `replies` are those that are taught, and `limit` is --max-new-tokens."""
    image_tokens = processor.most_image_tokens()
    if processor.context - limit < 64:
        raise UserError(f"--max-new-tokens {limit} leaves no room for a prompt in {processor.context} tokens")
    too_long = {}
    for question, reply in zip(questions, replies, strict=True):
        text = question.system + question.text + (instruction or tasks.THINK) + reply
        with blame(question.source):
            processor.check_embedded(text + question.answer)
        text_tokens = len(text.encode()) + 256  # no more than its bytes, and the chat template's
        if text_tokens + 2 * image_tokens * len(question.images) + limit <= processor.context:
            continue
        asked = len(processor.prompt(question.content(instruction)))
        replied = max(limit, len(processor.reply(reply)))
        if asked + replied > processor.context:
            too_long[question.source] = f"\n  {question.source}: {asked} tokens, and {replied} for the reply"
    if too_long:
        raise UserError(
            f"{len(too_long)} row(s) overrun the model's context of {processor.context} tokens. Shorten them, or lower "
            f"--max-pixels or --max-new-tokens:{''.join(list(too_long.values())[:100])}"
        )


@torch.no_grad()
def check_tokens_for_adapters(prompts: Sequence[str], replies: Sequence[str], processor: Processor) -> None:
    """Adapters leave the embeddings and the head as they are, where tokens that were never trained are all alike."""
    read = added_tokens_in(prompts, processor)
    written = added_tokens_in(replies, processor)
    if len(read) < 2 and not written:
        return
    model = load_model(processor.name)
    embeddings = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    mend = "and --lora-rank does not train it. Train without adapters first: --freeze-vision saves memory"
    if token := with_a_twin(written, head, head):
        raise UserError(f"the model cannot learn to write {token!r}: its row of the output head has a twin, {mend}")
    if token := with_a_twin(read, embeddings, embeddings[list(read.values())]):  # mere brackets may be alike
        say(f"warning: the model cannot tell {token!r} from another token of the prompts by its embedding, {mend}")


def added_tokens_in(texts: Sequence[str], processor: Processor) -> dict[str, int]:
    whole = "\0".join(set(texts))
    usable = processor.added.keys() - processor.structure - {processor.opening.strip()}
    return {token: processor.added[token] for token in sorted(usable) if token in whole}


def with_a_twin(tokens: dict[str, int], matrix: Tensor, among: Tensor) -> str | None:
    """The first token whose row of the matrix is like a second one of these rows."""
    rows = matrix[list(tokens.values())].float()
    distances = torch.cat([torch.cdist(rows, piece.float()) for piece in among.split(4096)], 1)  # [tokens, among]
    twins = (distances < ALIKE * matrix[:4096].float().norm(dim=1).mean()).sum(1) - 1
    return next((token for token, count in zip(tokens, twins, strict=True) if count > 0), None)
