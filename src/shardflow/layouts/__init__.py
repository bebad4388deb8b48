"""What each consumer expects: its keys, how it fuses, pads and splits them, and its files' names.
A layout is one table, which serves for reading and for writing."""

from shardflow.layouts.cosmos import COSMOS
from shardflow.layouts.cosmos_diffusion import COSMOS_DIFFUSION
from shardflow.layouts.cosmos_te import COSMOS_TE
from shardflow.layouts.hf import HF
from shardflow.layouts.megatron import MEGATRON
from shardflow.layouts.meta import META
from shardflow.layouts.names import GENERIC_RANK, STAGED_RANK
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.sglang import SGLANG
from shardflow.layouts.torchtitan import TORCHTITAN
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.layouts.vllm import VLLM

LAYOUTS = {
    layout.name: layout
    for layout in (
        COSMOS,
        COSMOS_TE,
        COSMOS_DIFFUSION,
        HF,
        TRANSFORMERS,
        VLLM,
        SGLANG,
        META,
        TORCHTITAN,
        MEGATRON,
        PLAIN,
    )
}
NAMINGS = [layout.naming for layout in LAYOUTS.values()]
RANK_PATTERNS = list(
    dict.fromkeys(
        [GENERIC_RANK, STAGED_RANK, *(pattern for naming in NAMINGS for pattern in naming.patterns)]
    )
)
SETTINGS_FILES = [
    name for layout in LAYOUTS.values() if layout.sidecars for name in layout.sidecars.settings_files
]
