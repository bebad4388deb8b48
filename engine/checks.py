"""Questions about tensors whose answer is nearly always yes, and which on a GPU would each cost a wait."""

from __future__ import annotations

import torch


class Checks:
    """Answers at once."""

    def equal(self, left: torch.Tensor, right: torch.Tensor) -> bool:
        return torch.equal(left, right)

    def finite(self, values: torch.Tensor) -> bool:
        return bool(_is_finite(values))


class Hopes(Checks):
    """Answers yes, and leaves the true answers on the device, to be fetched together."""

    def __init__(self) -> None:
        self.doubts: list[torch.Tensor] = []

    def equal(self, left: torch.Tensor, right: torch.Tensor) -> bool:
        self.doubts.append((left != right).any())
        return True

    def finite(self, values: torch.Tensor) -> bool:
        self.doubts.append(~_is_finite(values))
        return True


AT_ONCE = Checks()


def _is_finite(values: torch.Tensor) -> torch.Tensor:
    """The extremes are thirty times quicker to find than a mask, and a NaN spoils both."""
    return torch.stack(torch.aminmax(values)).isfinite().all()
