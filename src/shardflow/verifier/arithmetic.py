"""What a cast or a mean should give, worked out with torch."""

from collections.abc import Sequence

import torch

from shardflow.errors import RequestError
from shardflow.index.dtypes import DType
from shardflow.runtime.arrays import Array, retyped
from shardflow.runtime.checks import Checks
from shardflow.verifier.values import FLOATS, all_finite, is_plain_float

_NO_RIGHT_VALUE = -1
"""As bits, a NaN that no cast writes. It is expected where a value overflows, so that nothing matches."""


def torch_dtype(dtype: DType) -> torch.dtype:
    if not hasattr(torch, dtype.name):
        raise RequestError(f"torch {torch.__version__} has no dtype {dtype}")
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def after_cast(bits: torch.Tensor, source: DType, target: DType, checks: Checks) -> torch.Tensor:
    return after_rounding(bits.view(torch_dtype(source)), target, checks)


def after_rounding(values: torch.Tensor, target: DType, checks: Checks) -> torch.Tensor:
    narrowed = values.float() if values.itemsize == 8 and target.name != "float64" else values
    rounded: torch.Tensor = retyped(narrowed.to(torch_dtype(target)), target.size)
    if checks.holds(all_finite(rounded, FLOATS[target.name])):
        return rounded
    return _with_non_finite(rounded, values, target)


def after_mean(copies: Sequence[torch.Tensor], source: DType, target: DType) -> torch.Tensor:
    """The value of the target type that is nearest to the float64 mean."""
    values = [copy.view(torch_dtype(source)).double() for copy in copies]
    agree = torch.stack([copy == copies[0] for copy in copies]).all(0)
    total = sum(values[1:], values[0])
    exact = torch.where(agree, values[0], total / torch.full_like(total, len(values)))
    expected = _with_non_finite(_nearest(exact, target), exact, target)
    return torch.where(agree, copies[0], expected) if source == target else expected


def _nearest(exact: torch.Tensor, target: DType) -> torch.Tensor:
    """torch rounds to float32 on its way to 16 bits, which can land one step off. So neighbours are tried."""

    def error(bits: torch.Tensor) -> torch.Tensor:
        return (bits.view(torch_dtype(target)).double() - exact).abs()

    best: torch.Tensor = retyped(exact.to(torch_dtype(target)), target.size)
    if target.size == 2:
        for neighbour in (best - 1, best + 1):
            best = torch.where(error(neighbour) < error(best), neighbour, best)
    return best


def _with_non_finite(rounded: torch.Tensor, exact: torch.Tensor, target: DType) -> torch.Tensor:
    overflows = rounded.view(torch_dtype(target)).isinf() & exact.isfinite()
    rounded = torch.where(overflows, _NO_RIGHT_VALUE, rounded)
    return torch.where(exact.isnan(), FLOATS[target.name].quiet_nan, rounded)


def largest_gap(left: Array, right: Array, mask: Array, dtype: DType) -> float | None:
    """The largest absolute difference under the mask, for types that are plain numbers."""
    if not (is_plain_float(dtype) or dtype.name.startswith(("int", "uint8", "float8"))):
        return None
    first, second = (torch.as_tensor(side[mask]).view(torch_dtype(dtype)).double() for side in (left, right))
    gaps = (first - second).abs()
    return float(gaps.nan_to_num(nan=float("inf"), posinf=float("inf")).max())
