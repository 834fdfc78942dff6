"""The quality measure for language models. It imports nothing of fp4c, so the peer's environment can use it."""

import argparse
import statistics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 512


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("wikitext", type=Path, help="a folder with WikiText-2's valid.txt and test.txt")
    parser.add_argument("--texts", type=Path, help="a folder of .txt files of other kinds, to score on as well")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--threads", type=int, default=1)
    return parser


def load(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def windows(name: str, file: Path, count: int, skip: int = 0) -> torch.Tensor:
    """Up to `count` windows of a text, evenly spaced, starting at window `skip`."""
    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    ids = torch.tensor(tokenizer(file.read_text(encoding="utf-8-sig")).input_ids)
    rows = ids.unfold(0, LENGTH, LENGTH)
    return rows[skip :: max(1, len(rows) // count)][:count].clone()


def calibration(args: argparse.Namespace) -> torch.Tensor:
    return windows(args.model, args.wikitext / "valid.txt", 32)


def evaluation(args: argparse.Namespace, count: int = 16) -> dict[str, torch.Tensor]:
    others = sorted(args.texts.glob("*.txt")) if args.texts else []
    files = {"wikitext": args.wikitext / "test.txt"} | {file.stem: file for file in others}
    return {kind: windows(args.model, file, count) for kind, file in files.items()}


def divergence(original: torch.Tensor, logits: torch.Tensor) -> float:
    """Mean KL divergence from the original's prediction, in nats."""
    wanted, got = original.float().log_softmax(-1), logits.float().log_softmax(-1)
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()


@torch.no_grad()
def score(original: torch.nn.Module, quantized: torch.nn.Module, texts: dict[str, torch.Tensor]) -> str:
    """The divergence on each kind of text, over the positions that have a next token."""

    def of(row: torch.Tensor) -> float:
        return divergence(*(model(input_ids=row[None]).logits[0, :-1] for model in (original, quantized)))

    return "  ".join(f"{kind} {statistics.fmean(map(of, rows)):.4f}" for kind, rows in texts.items())
