"""Compile a small language model to NVFP4 with no data, run its ONNX export, and build its Blackwell kernels."""

from pathlib import Path

import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp4c

NAME = "HuggingFaceTB/SmolLM2-135M"
OUT = Path("out")
TEXT = (
    "A lighthouse is a tower that marks a dangerous coast or the way into a harbour. The earliest ones burned wood or "
    "coal in the open, and were hard to tell from any other fire on a hill. Oil lamps and curved mirrors made the beam "
    "brighter, but the great advance was a lens built from rings of glass, which could throw the light of one flame to "
    "the horizon. Each station was given its own pattern of flashes, so that a sailor with a chart could work out "
    "where the ship was. Keepers lived beside the lamp, trimmed its wick, wound the clockwork that turned the lens, "
    "and wrote down the weather. Today almost every light is automatic, and most ships steer by satellite."
)


def divergence(original: torch.Tensor, logits: torch.Tensor) -> float:
    """Mean KL divergence from the original's prediction of each next token, in nats."""
    wanted, got = original.log_softmax(-1), logits.log_softmax(-1)
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    compiled = fp4c.compile(model, effort="fast")
    print(compiled.log, compiled.report, sep="\n\n")

    print("\nExporting ONNX")
    path = compiled.export_onnx(OUT / "model.onnx")
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    (logits,) = onnxruntime.InferenceSession(path, options).run(["logits"], {"input_ids": ids.numpy()})
    original = model(ids).logits
    print(f"  {path}, {path.stat().st_size / 1e6:.0f} MB. KL divergence from the original on {ids.numel()} new tokens:")
    print(f"  compiled module  {divergence(original, compiled(ids).logits):.4f}")
    print(f"  onnxruntime      {divergence(original, torch.from_numpy(logits)):.4f}")

    print("\nCompiling kernels")
    manifest = compiled.emit_kernels(OUT / "kernels")
    for cubin in sorted(manifest.parent.glob("*.cubin")):
        print(f"  {cubin}")


if __name__ == "__main__":
    main()
