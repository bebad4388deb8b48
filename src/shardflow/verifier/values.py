"""Comparing batches of values. Everything is compared as bits, because NaN and -0 defeat `==`."""

from dataclasses import dataclass

import numpy

from shardflow.index.dtypes import DType
from shardflow.runtime.arrays import Array, clear, empty, on_host, retyped
from shardflow.runtime.checks import AT_ONCE, Checks


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int

    @property
    def infinity(self) -> int:
        """Every bit of the exponent. A value is finite unless it has them all."""
        return ((1 << self.exponent_bits) - 1) << self.mantissa_bits

    @property
    def sign(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def smallest(self) -> int:
        """The exponent of the least value above zero."""
        return 2 - (1 << (self.exponent_bits - 1)) - self.mantissa_bits

    @property
    def quiet_nan(self) -> int:
        """The one NaN that a cast or a mean may write."""
        return self.infinity | 1 << (self.mantissa_bits - 1)


FLOATS = {
    "bfloat16": FloatFormat(8, 7),
    "float16": FloatFormat(5, 10),
    "float32": FloatFormat(8, 23),
    "float64": FloatFormat(11, 52),
}
_NON_FINITE_BYTES = {
    "float8_e4m3fn": (0x7F, 0x7F),
    "float8_e4m3fnuz": (0xFF, 0x80),
    "float8_e5m2": (0x7C, 0x7C),
    "float8_e5m2fnuz": (0xFF, 0x80),
    "float8_e8m0fnu": (0xFF, 0xFF),
}
"""A mask, and the bits under it that make a value NaN or infinite."""


def is_plain_float(dtype: DType) -> bool:
    """Only these are cast and averaged."""
    return dtype.name in FLOATS


def can_underflow(source: DType, target: DType) -> bool:
    if not (is_plain_float(source) and is_plain_float(target)):
        return False
    return FLOATS[target.name].smallest > FLOATS[source.name].smallest


def differences(left: Array, right: Array, checks: Checks = AT_ONCE) -> Array | None:
    """A mask of the elements that differ, or None where there is none."""
    if left.itemsize == 16:
        mask = differences(_halves(left), _halves(right), checks)
        return None if mask is None else mask.any(-1)
    return None if checks.holds(_all_equal(left, right)) else left != right


def not_zero(bits: Array, checks: Checks) -> Array | None:
    """A mask of the elements that have any bit set, or None where there is none."""
    clear(zeros := empty(bits, bits.itemsize, bits.shape))
    return differences(bits, zeros, checks)


def _halves(bits: Array) -> Array:
    """On a new last axis."""
    return retyped(bits[..., None], bits.itemsize // 2)


def _all_equal(left: Array, right: Array) -> Array:
    """As 64-bit words where they can be, which is several times faster."""
    if (host := on_host(left)) is not None:
        left, right = host, on_host(right)
    if _fills_words(left) and _fills_words(right):
        left, right = retyped(left, 8), retyped(right, 8)
    return (left == right).all()


def _fills_words(bits: Array) -> bool:
    if not bits.ndim or bits.shape[-1] * bits.itemsize % 8:
        return False
    if isinstance(bits, numpy.ndarray):
        return bits.strides[-1] == bits.itemsize
    counts = (int(bits.storage_offset()), *bits.stride()[:-1])
    return bits.stride(-1) == 1 and all(count * bits.itemsize % 8 == 0 for count in counts)


def all_finite(bits: Array, form: FloatFormat) -> Array:
    if (signed := on_host(bits)) is None:
        return (bits & form.infinity).amax() != form.infinity
    # With no temporary: as integers, the largest signed one is the most extreme positive value, and the
    # largest unsigned one the most extreme negative value.
    positive, negative = int(signed.max()), int(signed.view(f"u{signed.itemsize}").max())
    return positive < form.infinity and negative < form.sign + form.infinity


def non_finite(bits: Array, dtype: DType, checks: Checks) -> Array | None:
    """A mask of the NaNs and infinities, or None where there is none."""
    if form := FLOATS.get(dtype.name):
        return None if checks.holds(all_finite(bits, form)) else bits & form.infinity == form.infinity
    if dtype.name in _NON_FINITE_BYTES:
        mask, pattern = _NON_FINITE_BYTES[dtype.name]
        others = bits & mask ^ pattern
        return None if checks.holds(others.min() != 0) else others == 0
    if dtype.name.startswith("complex"):
        found = non_finite(_halves(bits), DType(f"float{4 * dtype.size}", dtype.size // 2), checks)
        return None if found is None else found.any(-1)
    return None


def count_nonzero(bits: Array) -> Array:
    """For each tensor of a batch of floats, so the sign is shifted out. The counts stay on the device."""
    if (host := on_host(bits)) is None:
        return ((bits << 1) != 0).reshape(len(bits), -1).sum(1)
    return [numpy.count_nonzero(tensor) for tensor in host << 1]
