"""A model's geometry. Its family's file tells which tensors follow from that."""

from dataclasses import dataclass, field
from typing import Any, Literal

MAX_LAYERS = 10_000
MAX_EXPERTS = 500_000
"""Over all layers."""


@dataclass(frozen=True)
class Axis:
    """`count` units of `width` elements each. A split may fall only between units."""

    count: int
    noun: str
    width: int = 1
    shared: bool = False
    """Several ranks may hold the same unit, in a layout that repeats them."""

    @property
    def length(self) -> int:
        return self.count * self.width


def axis_of(length: int, number: int, dims: int) -> Axis:
    """One about which only its length is known."""
    return Axis(length, ("rows", "columns")[number] if dims <= 2 else f"entries of dim {number}")


Axes = dict[str, tuple[Axis, ...]]
"""By canonical tensor."""


@dataclass(frozen=True)
class Model:
    family: str
    layers: int
    dim: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    embedding_rows: int
    context_dim: int | None = None
    """The width of what cross-attention attends to, in models that have it."""
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False
    has_head: bool = True
    """False where the model may lack an output layer: it is tied, or is no language model."""
    rope: Literal["v1", "v2"] | None = None
    """Cosmos's rotary version, if known: v1 pairs adjacent rows of a head; v2, the default, its halves."""
    qk_norm_order: Literal["keep", "reorder"] | None = None
    """Whether qk norms follow v1's row order between the backends, if the user has said."""
    experts: int = 0
    expert_ffn: int = 0
    dense_layers: tuple[int, ...] = ()
    """In a mixture of experts, the layers that have one MLP instead."""
    sizes: dict[str, int | tuple[int, ...]] = field(default_factory=dict, hash=False)
    """Those that only its own family has, such as a tower's."""

    @property
    def variables(self) -> dict[str, Any]:
        """What the expressions in a table may name."""
        named = self.sizes | {name: value for name, value in vars(self).items() if name != "sizes"}
        return {name: frozenset(v) if isinstance(v, tuple) else v for name, v in named.items()}

    @property
    def is_plausible(self) -> bool:
        """Whether a table can be written out for it."""
        return (
            min(self.heads, self.kv_heads, self.head_dim, self.layers) > 0
            and min(self.dim, self.ffn, self.vocab, self.embedding_rows, self.experts, self.expert_ffn) >= 0
            and self.layers <= MAX_LAYERS
            and self.layers * self.experts <= MAX_EXPERTS
        )

    def describe(self) -> str:
        mlp = f"{self.experts} experts of {self.expert_ffn}" if self.experts else f"ffn {self.ffn}"
        text = (
            f"{self.family}: {self.layers} layers, dim {self.dim}, {self.heads} heads ({self.kv_heads} KV) "
            f"of {self.head_dim}, {mlp}, vocabulary {self.vocab}"
        )
        traits = {"cross-attention": self.context_dim, "tied": self.tied, "rotary v1": self.rope == "v1"}
        return ", ".join([text, *(trait for trait, present in traits.items() if present)])
