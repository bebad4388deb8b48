"""Holding a block of the output against its formula."""

import itertools
from dataclasses import dataclass

import torch

from shardflow.index.dtypes import DType
from shardflow.mapping.formulas import Agreed, Formula, Quantised, Read, Scales
from shardflow.runtime.arrays import retyped
from shardflow.runtime.checks import AT_ONCE, Checks
from shardflow.verifier import values
from shardflow.verifier.arithmetic import after_cast, after_rounding, torch_dtype
from shardflow.verifier.decoding import decoded
from shardflow.verifier.derived import DerivedBlock
from shardflow.verifier.interpreter import Lean, Term, leaning
from shardflow.verifier.tally import Tally


@dataclass(frozen=True)
class FormulaCheck:
    key: str
    formula: Formula
    term: Term
    dtype: DType
    """Of the output."""
    has_products: bool
    counts_underflow: bool

    def faults(self, found: torch.Tensor, figures: Tally | None, checks: Checks) -> torch.Tensor | None:
        """A mask of the wrong elements, or None where there is none. `found` is a batch of one."""
        mask = values.differences(self._expected(Lean(), found.device, figures, checks), found, checks)
        if mask is None or not self.has_products:
            return mask
        # Another right evaluation may lie on the other side of a rounding boundary.
        ends = [
            self._expected(Lean(*lean), found.device, None, AT_ONCE)
            for lean in itertools.product((-1, 1), repeat=2)
        ]
        numbers = torch.stack([bits.view(torch_dtype(self.dtype)).double() for bits in ends])
        number = found.view(torch_dtype(self.dtype)).double()
        wrong: torch.Tensor = mask & ~((numbers.amin(0) <= number) & (number <= numbers.amax(0)))
        return wrong

    def _expected(
        self, lean: Lean, device: torch.device, figures: Tally | None, checks: Checks
    ) -> torch.Tensor:
        formula, term = self.formula, self.term
        if isinstance(formula, Agreed):
            return term.bits(formula.reads[0])
        if isinstance(formula, Scales):
            scales: torch.Tensor = retyped(term.scales(formula, term.box, lean), self.dtype.size)
            return scales.to(device)[None]
        if isinstance(formula, Quantised):
            codes, matrix, scales = term.quantised(formula, lean)
            if figures is not None:
                self._measure_error(codes.view(torch.uint8), matrix, scales, figures)
            return codes.view(torch.uint8)[None]
        if isinstance(formula, Read) and not any(
            isinstance(p.stored, DerivedBlock) for p, _ in term.held[formula]
        ):
            bits, dtype = term.bits(formula), term.held[formula][0][0].stored.dtype
            return bits if dtype == self.dtype else after_cast(bits, dtype, self.dtype, checks)
        exact = leaning(term.value(formula), lean)[None]
        rounded = after_rounding(exact, self.dtype, checks)
        if figures is not None and self.counts_underflow:
            counts = (values.count_nonzero(bits) for bits in (retyped(exact, exact.itemsize), rounded))
            figures.add_cast([self.key], *counts)
        return rounded

    def _measure_error(
        self, codes: torch.Tensor, matrix: torch.Tensor, scales: torch.Tensor, figures: Tally
    ) -> None:
        error = decoded(codes, "e4m3").mul_(scales).sub_(matrix)
        lost, whole = torch.stack([torch.linalg.vector_norm(each) for each in (error, matrix)]).tolist()
        figures.squared_error[self.key] += lost**2
        figures.squared_norm[self.key] += whole**2
