"""torch's dtypes, and casts and means, whose bits depend on neither device, strides nor block size."""

from collections.abc import Sequence

import torch

from shardflow.errors import RequestError
from shardflow.index.dtypes import CANONICAL_NAN, DType
from shardflow.runtime.arrays import CARRIERS
from shardflow.runtime.checks import Checks


def carrier(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, CARRIERS[dtype.size])
    return found


def torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise RequestError(f"torch {torch.__version__} has no dtype {dtype}")
    return found


def cast(bits: torch.Tensor, source: DType, target: DType, key: str, checks: Checks) -> torch.Tensor:
    values = bits.view(torch_dtype(source))
    # From float64, torch's CPU kernels go by way of float32. Saying so makes every device agree.
    narrowed = values.float() if source.size == 8 and target.size < 8 else values
    return _checked_bits(values, narrowed.to(torch_dtype(target)), target, key, checks)


def mean(
    copies: Sequence[torch.Tensor], source: DType, target: DType, key: str, checks: Checks
) -> torch.Tensor:
    """Added in rank order in float64 and rounded once. Where the copies agree, the value is theirs."""
    first = copies[0].view(torch_dtype(source))
    total, agree = first.to(torch.float64, copy=True), torch.ones_like(first, dtype=torch.bool)
    for copy in copies[1:]:
        total += copy.view(first.dtype)
        agree &= copy == copies[0]
    # A tensor as the divisor, because CUDA turns division by a number into an inexact multiplication.
    exact = torch.where(agree, first.double(), total / total.new_full((), len(copies)))
    rounded = (_round_to_odd(exact) if target.size < 4 else exact).to(torch_dtype(target))
    bits = _checked_bits(exact, rounded, target, key, checks)
    return torch.where(agree, copies[0], bits) if source == target else bits


def _round_to_odd(exact: torch.Tensor) -> torch.Tensor:
    """A float32 from which rounding to 16 bits gives what rounding the float64 directly would."""
    nearest = exact.float()
    inexact = (nearest != exact) & nearest.isfinite()
    truncated = nearest.view(torch.int32) - (inexact & (nearest.abs() > exact.abs())).int()
    return (truncated | inexact.int()).view(torch.float32)


def _checked_bits(
    before: torch.Tensor, after: torch.Tensor, target: DType, key: str, checks: Checks
) -> torch.Tensor:
    """Refuses an overflow, and gives every NaN the same bits."""
    bits = after.view(carrier(target))
    # The extremes are thirty times quicker to find than a mask, and a NaN spoils both.
    if checks.holds(torch.stack(torch.aminmax(after)).isfinite().all()):
        return bits
    overflowed = after.isinf() & before.isfinite()
    if bool(overflowed.any()):
        raise RequestError(
            f"{key} holds {before[overflowed][0].item():.6g}, which would overflow {target}",
            advice="Choose a wider --dtype, or spare the tensor with --keep-dtype.",
        )
    return bits.masked_fill(after.isnan(), CANONICAL_NAN[target.name])
