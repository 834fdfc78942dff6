"""Compare fp4c with plain rounding on other kinds of model: GPT-2, a BERT and a ViT."""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
import transformers
import yardstick
from PIL import Image
from transformers.pytorch_utils import Conv1D

import fp4c

Batch = dict[str, torch.Tensor]
MODELS = {
    "gpt2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "bert": ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
}


def plainly_rounded(model: torch.nn.Module, names: list[str]) -> torch.nn.Module:
    """Weights and inputs rounded to nearest, each input with the best tensor scale for it."""
    model = copy.deepcopy(model)
    for layer in map(model.get_submodule, names):
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        weight.copy_(fp4c.quantize(weight).dequantize())
        layer.register_forward_pre_hook(lambda _, inputs: fp4c.quantize(inputs[0]).dequantize())
    return model


def pictures(name: str, folder: Path) -> tuple[list[Batch], list[Batch]]:
    """Every third picture is for scoring."""
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    batches = [
        dict(processor(Image.open(file).convert("RGB"), return_tensors="pt")) for file in sorted(folder.iterdir())
    ]
    return [batch for index, batch in enumerate(batches) if index % 3], batches[::3]


def passages(name: str, folder: Path) -> tuple[list[Batch], list[Batch]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    splits = yardstick.windows(name, folder / "valid.txt", 32), yardstick.windows(name, folder / "test.txt", 16)
    if tokenizer.mask_token_id is not None:  # as in BERT's training
        for ids in splits:
            ids[:, 3::7], ids[:, 0], ids[:, -1] = (
                tokenizer.mask_token_id,
                tokenizer.cls_token_id,
                tokenizer.sep_token_id,
            )
    calibration, evaluation = ([{"input_ids": row[None]} for row in ids] for ids in splits)
    return calibration, evaluation


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("data", type=Path, help="WikiText-2's folder, or for vit a folder of photographs")
    parser.add_argument("--effort", default="default")
    args = parser.parse_args()
    name, kind = MODELS[args.model]
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    calibration, evaluation = (pictures if args.model == "vit" else passages)(name, args.data)
    start = time.perf_counter()
    compiled = fp4c.compile(model, calibration, tolerance=None, effort=args.effort)
    print(compiled.log, compiled.report, f"{name}  {time.perf_counter() - start:.0f} s", sep="\n")
    plain = plainly_rounded(model, [layer.name for layer in compiled.report.layers if layer.eligible])
    scores: dict[str, list[float]] = {"plain rounding": [], "fp4c": []}
    for batch in evaluation:
        original = model(**batch).logits
        for found, quantized in zip(scores.values(), (plain, compiled), strict=True):
            found.append(yardstick.divergence(original, quantized(**batch).logits))
    print("  ".join(f"{label} {statistics.fmean(found):.4f}" for label, found in scores.items()))


if __name__ == "__main__":
    main()
