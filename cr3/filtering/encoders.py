"""Loading the filter's two encoders. torch is imported only when one is needed."""

import functools
import os
from typing import Any

from cr3.errors import UserError, first_line


@functools.cache
def encoder(kind: str, name: str) -> Any:
    """SBERT for "text", else DINOv2's processor and model. A run that has all of its scores loads neither."""
    import transformers

    from cr3.launch import has_gpu

    transformers.logging.disable_progress_bar()
    local_rank = os.environ.get("LOCAL_RANK", 0)
    device = f"cuda:{local_rank}" if has_gpu() else "cpu"
    try:
        if kind == "text":
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(name, device=device)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name)
        return processor, model.to(device)
    except Exception as error:  # the hub client's errors have no common base
        advice = f"check the name and the network ({first_line(error)})"
        raise UserError(f"cannot load --{kind}-model {name}: {advice}") from error
