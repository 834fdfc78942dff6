"""What rounding one group would do to the model's output, from a sample of its inputs and their gradients."""

import copy

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fp4c.fitting.statistics import Statistics
from fp4c.formats import Format
from fp4c.operators import InputQuantizer


def estimate_damage(statistics: Statistics, format: Format, quantizer: InputQuantizer | None) -> tuple[float, float]:
    """Of rounding the weights, and of rounding the input.

    An error e in the input costs (gradient * e)^2. A gradient is a mix of the weight's rows, each by how much its
    output matters, so it stands in for them: an error e in it costs (input * e)^2.
    """
    rows, weights = statistics.sample()
    x, gradient = rows.x, rows.gradient
    if quantizer is not None:
        x, gradient = quantizer.transform(x), quantizer.weight_for(gradient)
    as_weights = InputQuantizer(format, format.weight_peaks[::2], x.new_ones(()))
    # Fitting cancels the error on the few enormous positions, which the cap sets aside.
    of_weights = (weights * rows.cap) @ (_error(gradient, as_weights) * x).square().sum(1)
    of_input = 0.0 if quantizer is None else (weights @ (_error(x, quantizer) * gradient).square().sum(1)).item()
    return _flatness(x - x.median(0).values) * of_weights.item(), of_input


def _flatness(x: Tensor) -> float:
    """The share of plain rounding's damage that compensation leaves: the more alike the inputs, the less.

    It is the geometric over the arithmetic mean of the spectrum of the rows' directions.
    """
    directions = normalize(x.double(), eps=1e-30)
    spectrum = torch.linalg.eigvalsh(directions @ directions.T)[-x.shape[1] :].clamp(min=1e-3)
    return (spectrum.log().mean().exp() / spectrum.mean()).item()


def _error(rows: Tensor, quantizer: InputQuantizer) -> Tensor:
    """What rounding adds to each value, under a tensor scale that suits its row."""
    sizes = rows.abs().amax(1, keepdim=True).clamp(min=1e-30)
    rows, quantizer, carried = rows / sizes, copy.deepcopy(quantizer), quantizer.carried
    quantizer.tensor_scale = quantizer.format.tensor_scale(rows.new_full((), 2))
    rounded = quantizer.round(rows).dequantize()
    error = rounded[:, carried:] - rows
    error[:, :carried] += rounded[:, :carried]
    return error * sizes
