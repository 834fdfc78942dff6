"""What fp4c knows of Hugging Face language models: how to recognise one, and how to make it write."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fp4c.log import progress
from fp4c.matmul import rough_dtype

PASSAGE = 128  # tokens written from one start; many short passages are more varied, and faster, than a few long ones
ROW = 512  # tokens in a row of data
MOST_AT_ONCE = 64  # passages


def can_generate(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def can_write(model: Any) -> bool:
    """Whether the model continues text from token ids alone."""
    return can_generate(model) and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def switch_cache_off(model: nn.Module) -> None:
    """A key/value cache is an object that a graph can neither take nor return."""
    for module in model.modules():
        for settings in (getattr(module, name, None) for name in ("config", "generation_config")):
            if settings is not None and hasattr(settings, "use_cache"):
                settings.use_cache = False


@torch.no_grad()
def write(model: Any, tokens: int) -> Tensor:
    """Rows of text sampled from the model. Each passage starts at a random token, which sets its language and topic."""
    embedding = model.get_input_embeddings().weight
    row = min(ROW, getattr(model.config, "max_position_embeddings", None) or ROW)
    passage = min(PASSAGE, row)
    row -= row % passage
    starts = torch.randint(len(embedding), (-(-tokens // row) * row // passage, 1), device=embedding.device)
    if embedding.dtype == torch.float32:
        model = copy.deepcopy(model).to(rough_dtype(embedding.device))
    passages = []
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for batch in starts.split(MOST_AT_ONCE):
        text, cache = [batch], None
        for _ in progress(range(passage - 1), "write calibration text"):
            output = model(input_ids=text[-1] if cache else torch.cat(text, 1), use_cache=True, **{cache_name: cache})
            cumulative = output.logits[:, -1, : len(embedding)].float().softmax(-1).cumsum(-1)
            drawn = torch.searchsorted(cumulative, torch.rand_like(cumulative[:, -1:]) * cumulative[:, -1:])
            text.append(drawn.clamp(max=len(embedding) - 1))
            cache = output.get(cache_name, output.get("past_key_values"))
        passages.append(torch.cat(text, 1))
    return torch.cat(passages).view(-1, row)
