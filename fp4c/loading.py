"""The command's files, read into models and data."""

import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fp4c import language, pt2
from fp4c.calls import Call
from fp4c.errors import Error, choose, first_line, require

Model = nn.Module | ExportedProgram
Batches = list[dict[str, Tensor]]

FEWEST_WINDOWS = 16  # a short text gets shorter windows, so that some can be held out
SHORTEST_WINDOW = 32  # tokens


def load_model(name: str) -> Model:
    """A .pt2 file, or a Hugging Face model in its checkpoint's dtype."""
    if name.lower().endswith(".pt2"):
        return pt2.load(Path(name))
    if Path(name).is_file():
        raise Error(f"{name} is not a .pt2 file. Give a file from torch.export.save, or a Hugging Face name or folder.")
    require("huggingface", "A Hugging Face model")
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        return _pretrained(transformers, name)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"Cannot load {name} ({first_line(error)}). Give the name or folder of a Hugging Face model "
            "that has safetensors weights and needs no code of its own."
        ) from error


def _pretrained(transformers: Any, name: str) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = next(iter(config.architectures or ()), "")
    kind: Any = getattr(transformers, architecture, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise Error(
            f"The config of {name} names no class of transformers in `architectures` (found {architecture!r}). "
            "Load the model yourself and pass it to fp4c.compile."
        )
    if getattr(config, "quantization_config", None):
        raise Error(f"{name} is already quantized. Give the original checkpoint.")
    model, found = kind.from_pretrained(
        name,
        dtype="auto",
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation=None,  # a config may otherwise name a kernel to download and run
        output_loading_info=True,
    )
    if missing := found["missing_keys"]:
        raise Error(f"{name} has no weights for {min(missing)}, which {architecture} needs. Give a whole checkpoint.")
    return model


def load_compiled(file: Path) -> Callable[[Call], list[Tensor]]:
    """A saved compiled model, as a function from a batch to its flat outputs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base
        raise Error(f"onnxruntime cannot load {file} ({first_line(error)}). Run fp4c compile again.") from error
    names = [value.name for value in session.get_inputs()]

    def run(call: Call) -> list[Tensor]:
        given = dict(zip(call.structure.names, call.tensors, strict=True))
        if "attention_mask" in given.keys() - names and given["attention_mask"].all():  # it hides nothing
            del given["attention_mask"]
        if given.keys() != set(names):
            raise Error(f"{file} takes {', '.join(names)}, but the data has {call}. Give those, or compile with these.")
        try:
            return list(map(torch.from_numpy, session.run(None, {name: t.numpy() for name, t in given.items()})))
        except Exception as error:
            raise Error(f"{file} fails on {call} ({first_line(error)}). Give data like that of compiling.") from error

    return run


def float_types(model: Model) -> list[torch.dtype]:
    return [parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()]


def load_data(path: Path | None, model: Model, name: str) -> Batches | None:
    """None if the model can supply its own data. `name` is where its tokenizer is."""
    if path is None:
        if language.can_write(model) or (isinstance(model, ExportedProgram) and model.example_inputs):
            return None
        raise Error(f"{name} cannot write its own calibration data. Pass --data with a .txt or .npz file.")
    read = choose("type of data file", path.suffix, {".txt": _text, ".npz": _arrays})
    try:
        return read(path, model, name)
    except Error:
        raise
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except Exception as error:
        raise Error(f"Cannot read {path} as data for {name} ({first_line(error)}).") from error


def _text(path: Path, model: Any, name: str) -> Batches:
    """One batch for each window of tokens."""
    if isinstance(model, ExportedProgram) or model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise Error(f"fp4c cannot make the inputs of {name} from text. Pass an .npz file with an array per argument.")
    lines = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).split("\n")
    text = "\n".join(line.rstrip() for line in lines if line.strip())
    if not text or "\0" in text:
        raise Error(f"{path} is empty or holds NUL bytes. Give plain UTF-8 text like the model will read.")
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one when it finds no files
        raise Error(f"{name} has no tokenizer. Save one in its folder, or pass token ids in an .npz file.")
    longest = min(language.ROW, getattr(model.config, "max_position_embeddings", None) or language.ROW)
    window = min(longest, max(SHORTEST_WINDOW, len(tokenizer(text).input_ids) // FEWEST_WINDOWS))
    rows = tokenizer(text, max_length=window, truncation=True, return_overflowing_tokens=True).input_ids
    windows = [torch.tensor([row]) for row in rows]
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows]


def _arrays(path: Path, model: Model, name: str) -> Batches:
    """Arrays by argument name, cut along their first axis."""
    with path.open("rb") as opened, np.lib.npyio.NpzFile(opened, allow_pickle=False) as file:
        tensors = {key: torch.from_numpy(file[key]) for key in file}
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors.values()}
    if len(lengths) != 1 or not (rows := lengths.pop()):
        raise Error(f"{path} needs arrays with one row for each sample, named as the model's arguments.")
    dtype = next(iter(float_types(model)), torch.float32)  # NumPy's default is float64
    tensors = {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
    # A program may take no other batch size than its example's.
    example = pytree.tree_leaves(model.example_inputs) if isinstance(model, ExportedProgram) else []
    size = next((len(leaf) for leaf in example if isinstance(leaf, Tensor) and leaf.ndim), 1)
    starts = range(0, max(1, rows - size + 1), size)
    return [{key: tensor[start : start + size] for key, tensor in tensors.items()} for start in starts]
