"""Faults in the writer's code, each with a request whose output it changes."""

from typing import NamedTuple

import torch

import shardflow
from tests.checkpoints import distinct, save, save_copies, save_llama
from tests.oracles import by_hand, tiny_models
from tests.oracles.experts import save_moe


def _column_view(folder):
    """Half the columns of a wider storage, as NVIDIA's script leaves a rank."""
    return save({"w": distinct("w", (64, 64))[:, :32]}, folder / "m.pt")


def _sparse_view(folder):
    """Its rows lie so far apart that each is read by itself."""
    return save({"w": distinct("w", (6, 20_000))[:, :8]}, folder / "m.pt")


def _matrices(folder):
    return save({key: distinct(key, (128, 128)) for key in "ab"}, folder / "m.safetensors")


def _mixed_strides(folder):
    return save({"w.0": distinct("0", (8, 8)), "w.1": distinct("1", (8, 8)).T}, folder / "m.pt")


def _numbered_views(folder):
    return save({f"w.{n}": distinct(str(n), (8, 8))[:, :4] for n in range(3)}, folder / "m.pt")


def _uneven(folder):
    """Three tensors of a kind, with another between the last two."""
    shapes = {"w.0": (8, 8), "w.1": (8, 8), "other": (4, 4), "w.2": (8, 8)}
    return save({key: distinct(key, shape) for key, shape in shapes.items()}, folder / "m.pt")


def _non_finite(folder):
    nans = torch.tensor([0x7FC00000, -1, 0x7F800001, 0], dtype=torch.int32).view(torch.float32)
    return save({"w": nans}, folder / "m.pt")


def _three_copies(folder):
    """The last mean lies just above the middle of two bfloat16 values, by less than float32 can tell."""
    last = [2 + 3 / 256, 1.0, 2.0**-40]
    copies = [torch.cat([distinct(str(rank), (64,)), torch.tensor([last[rank]])]) for rank in range(3)]
    return save_copies(folder, [{"w": copy} for copy in copies])


def _converted(save_source, **options):
    def make(folder):
        return shardflow.convert(save_source(folder / "original"), folder / "converted", **options).dest

    return make


SOURCES = {
    "llama": save_llama,
    "two kv heads": by_hand.save_hf,
    "wide heads": lambda folder: save_llama(folder, num_attention_heads=4),
    "column view": _column_view,
    "sparse view": _sparse_view,
    "matrices": _matrices,
    "mixed strides": _mixed_strides,
    "numbered views": _numbered_views,
    "uneven": _uneven,
    "non-finite": _non_finite,
    "too large": lambda folder: save({"w": torch.tensor([1.0, 1e6])}, folder / "m.pt"),
    "three copies": _three_copies,
    "experts": lambda folder: save_moe(folder, "separate"),
    "transposed experts": lambda folder: save_moe(folder, "deepep"),
    "hf ranks": _converted(save_llama, tp=2),
    "vllm ranks": _converted(by_hand.save_hf, layout="vllm", tp=4),
    "meta ranks": _converted(by_hand.save_hf, layout="meta"),
    "megatron": _converted(by_hand.save_hf, layout="megatron"),
    "megatron's experts": _converted(lambda folder: tiny_models.folder(folder, "mixtral"), layout="megatron"),
    "transformers' ranks": _converted(
        lambda folder: save_moe(folder, "separate"), layout="transformers", tp=2, ep=2
    ),
    "uneven ranks": _converted(save_llama, layout="transformers", tp=2),
    "matrix ranks": _converted(_matrices, tp=2, split="*:1"),
    "chunks": _converted(_matrices, format="dcp", tp=2, dp_shard=2, split="*:1"),
}
_MEAN = {"replicate": "w", "replicas": "mean", "dtype": "bfloat16"}
REQUESTS = {
    "split": ("llama", {"tp": 2}),
    "merge": ("hf ranks", {}),
    "merge columns": ("matrix ranks", {}),
    "parts": ("llama", {"max_file_size": "20kB"}),
    "to vllm": ("two kv heads", {"layout": "vllm", "tp": 4}),
    "to stages": ("llama", {"layout": "vllm", "tp": 2, "pp": 2}),
    "from vllm": ("vllm ranks", {"layout": "hf"}),
    "to meta": ("wide heads", {"layout": "meta"}),
    "to meta in small windows": ("two kv heads", {"layout": "meta", "memory": "16KiB"}),
    "from meta": ("meta ranks", {"layout": "hf"}),
    "to megatron": ("two kv heads", {"layout": "megatron", "tp": 2}),
    "from megatron": ("megatron", {"layout": "hf"}),
    "to megatron's experts": ("experts", {"layout": "megatron", "tp": 2, "ep": 2}),
    "from megatron's experts": ("megatron's experts", {"layout": "hf"}),
    "to megatron's ranks": ("experts", {"layout": "megatron", "format": "torch", "ep": 2}),
    "to fused torchtitan": ("two kv heads", {"layout": "torchtitan", "layout_option": "names=fused"}),
    "to transposed experts": ("experts", {"layout_option": "experts=deepep"}),
    "from transposed experts": ("transposed experts", {"layout": "hf"}),
    "column view": ("column view", {}),
    "sparse view": ("sparse view", {}),
    "mixed strides": ("mixed strides", {}),
    "numbered views": ("numbered views", {}),
    "to experts' ranks": ("experts", {"tp": 2}),
    "to dealt experts": ("experts", {"layout": "transformers", "tp": 2, "ep": 2}),
    "from dealt experts": ("transformers' ranks", {"layout": "hf"}),
    "to uneven ranks": ("llama", {"layout": "transformers", "tp": 2}),
    "from uneven ranks": ("uneven ranks", {"layout": "hf"}),
    "uneven": ("uneven", {}),
    "copy": ("matrices", {}),
    "to torch": ("matrices", {"format": "torch"}),
    "columns": ("matrices", {"tp": 2, "split": "*:1"}),
    "small windows": ("matrices", {"tp": 2, "split": "*:1", "memory": "64KiB"}),
    "to chunks": ("matrices", {"format": "dcp", "tp": 2, "dp_shard": 2, "split": "*:1"}),
    "from chunks": ("chunks", {"format": "safetensors"}),
    "from chunks to rows": ("chunks", {"format": "safetensors", "memory": "64KiB"}),
    "cast": ("matrices", {"dtype": "bfloat16"}),
    "cast of NaN": ("non-finite", {"dtype": "bfloat16"}),
    "cast that overflows": ("too large", {"dtype": "float16"}),
    "mean": ("three copies", _MEAN),
}


class Fault(NamedTuple):
    name: str
    request: str
    old: str
    """Occurs once in its module."""
    new: str


FAULTS = {
    "source.discovery": [
        Fault(
            "ranks in reverse",
            "merge columns",
            "for parts in held.values()]",
            "for parts in reversed(held.values())]",
        ),
    ],
    "index.boxes": [
        Fault("column-major strides", "to torch", "tuple(reversed(strides))", "tuple(strides)"),
        Fault(
            "always the chunk's corner", "from chunks to rows", "(start - at, stop - at)", "(0, stop - start)"
        ),
        Fault("overlap a row short", "from chunks", "min(b, d))", "min(b, d) - (d == 64))"),
        Fault("always the block's corner", "from chunks", "slice(*side)", "slice(0, side[1] - side[0])"),
        Fault("every share is the first", "columns", "(start, stop), *box[", "(0, stop - start), *box["),
        Fault(
            "a broken row from the row before",
            "small windows",
            "((row, row + 1), *box)",
            "((max(row - 1, 0), max(row, 1)), *box)",
        ),
    ],
    "index.stored": [
        Fault("offset in elements", "small windows", "skipped * self.dtype.size", "skipped"),
        Fault(
            "view without its gaps",
            "column view",
            "extent(box), self.strides",
            "extent(box), row_major(self.shape)",
        ),
    ],
    "index.chunks": [
        Fault("chunks in reverse", "from chunks", "chunks[number].stored", "chunks[-1 - number].stored"),
        Fault(
            "first chunk passed over",
            "from chunks",
            "range(first, len(chunks))",
            "range(first + 1, len(chunks))",
        ),
        Fault(
            "shards overlap", "to chunks", "min(start + number * share, stop)", "start + number * (share - 1)"
        ),
    ],
    "index.dtypes": [
        Fault("another NaN", "cast of NaN", '"bfloat16": 0x7FC0,', '"bfloat16": 0x7FC1,'),
    ],
    "layouts.table": [
        Fault("too much padding", "split", "return shares if", "return shares + tp * (tp > 1) if"),
        Fault("padding for each rank", "to vllm", 'self.per_rank == "always" or', "True or"),
        Fault(
            "values rotated too", "to fused torchtitan", "position < self.ordered", "position <= self.ordered"
        ),
        Fault(
            "slabs in reverse",
            "to transposed experts",
            "in range(0, len(parts), fused)",
            "in range(0, len(parts), fused)[::-1]",
        ),
        Fault("shares counted on the rows", "split", "self.along if self.split is None else self.split", "0"),
    ],
    "mapping.keymap": [
        Fault(
            "a share too long", "split", "axis.length) // self.tp", "axis.length) // self.tp + (self.tp > 1)"
        ),
        Fault("chunks rounded down", "to uneven ranks", "-(-length // self.tp)", "length // self.tp"),
        Fault("all ranks get the first experts", "to dealt experts", "row.stack, rank)", "row.stack, 0)"),
        Fault("KV heads not repeated", "to vllm", "-(-self.tp // axis.count)", "1"),
        Fault("stages swapped", "to stages", "row.stages == (stage,)", "row.stages != (stage,)"),
    ],
    "planning.planner": [
        Fault(
            "ranks split in reverse",
            "split",
            "rank // target.sharers",
            "(target.tp - 1 - rank) // target.sharers",
        ),
        Fault(
            "KV heads 0 1 0 1",
            "to vllm",
            "rank // target.sharers(row, part)",
            "rank % (target.tp // target.sharers(row, part))",
        ),
        Fault(
            "parts fused in reverse",
            "to vllm",
            "return concat(tensors, row.axis)",
            "return concat(tensors[::-1], row.axis)",
        ),
        Fault("experts in reverse", "to megatron's experts", "start + inner])", "start + inner][::-1])"),
        Fault("groups not interleaved", "to megatron", "zip(*turns, strict=True)", "turns"),
        Fault("padding first", "split", "tensor.dtype)], axis", "tensor.dtype)][::-1], axis"),
        Fault("slabs stacked in reverse", "to transposed experts", "stack(slabs)", "stack(slabs[::-1])"),
        Fault(
            "tensors of one name share a plan, whatever their strides",
            "mixed strides",
            "(tensor.dtype, tensor.shape, tensor.strides)",
            "(tensor.dtype, tensor.shape)",
        ),
        Fault(
            "equal layers share their sources too",
            "split",
            "model.kind, sources)",
            "model.kind, model.sources)",
        ),
    ],
    "planning.canonical": [
        Fault("ranks merged in reverse", "merge", "concat(distinct,", "concat(distinct[::-1],"),
        Fault("a repeated head taken twice", "from vllm", "blocks[:: source.sharers(row, part)]", "blocks"),
        Fault("experts from the other rank", "from dealt experts", "stored[holder]", "stored[-1 - holder]"),
        Fault("another layer's experts", "from megatron's experts", "(node, layer)", "(node, 0)"),
        Fault(
            "uneven ranks merged in reverse",
            "from uneven ranks",
            "yield from cut(concat(ranks,",
            "yield from cut(concat(ranks[::-1],",
        ),
        Fault("parts unfused in reverse", "from transposed experts", "rank[number]", "rank[-1 - number]"),
        Fault(
            "groups read in reverse",
            "from megatron",
            "turns[number :: len(parts)]",
            "turns[number :: len(parts)][::-1]",
        ),
        Fault("the first copy for the mean", "mean", "elif part in means", "elif False"),
    ],
    "planning.rotary_order": [
        Fault("rotary order not stored", "to meta", "_reordered(block, order, _TO_STORED)", "block"),
        Fault(
            "rotary order not undone",
            "from meta",
            '-> (head partner pair) ..."',
            '-> (head pair partner) ..."',
        ),
        Fault(
            "rotary halves and pairs mixed up",
            "to meta",
            '("pair", order.period // 2), ("partner", 2)',
            '("pair", 2), ("partner", order.period // 2)',
        ),
    ],
    "planning.lazy": [
        Fault("a crop forgets its offset", "small windows", "(at + start, at + stop)", "(start, stop)"),
        Fault("always the first slab", "from transposed experts", "index, index + 1)", "0, 1)"),
        Fault(
            "squares not transposed",
            "to transposed experts",
            "return Transpose(node,",
            "return node if len(set(node.shape)) == 1 else Transpose(node,",
        ),
        Fault(
            "a cut head's rows in place",
            "to meta in small windows",
            "_origins(node.pattern, node.sizes, period)[row % period]",
            "row % period",
        ),
        Fault(
            "a constant's bytes reversed",
            "to vllm",
            "last * node.dtype.size]",
            "last * node.dtype.size][::-1]",
        ),
    ],
    "planning.meshing": [
        Fault(
            "a shard never saved", "to chunks", "for shard in range(shards)", "for shard in range(shards - 1)"
        ),
        Fault(
            "every rank saves the first columns",
            "to chunks",
            "part), split, mesh.tp, rank)",
            "part), split, mesh.tp, 0)",
        ),
    ],
    "planning.plan": [
        Fault("files named for other ranks", "split", "file(r, number)", "file(after.tp - 1 - r, number)"),
        Fault("the index names the first part", "parts", "key: part.name for", "key: parts[0].name for"),
        Fault(
            "a key in no part",
            "parts",
            "parts[-1][key] = tensor",
            "parts[-1] |= {} if 'norm' in key else {key: tensor}",
        ),
        Fault(
            "every chunk from the corner",
            "to chunks",
            "chunk=item.box)",
            "chunk=tuple((0, b - a) for a, b in item.box))",
        ),
    ],
    "writer.reading": [
        Fault(
            "wrong row pitch",
            "column view",
            "target.shape, strides))",
            "target.shape, row_major(target.shape)))",
        ),
        Fault(
            "wrong pitch of far rows",
            "sparse view",
            "self._gather(file, offset + index * pitch,",
            "self._gather(file, offset + index * slab,",
        ),
        Fault("a strided block read straight", "column view", "if strides == row_major(shape):", "if True:"),
        Fault(
            "a raw block taken for packed",
            "columns",
            "block.shape, block.strides)\n        if len(found)",
            "block.shape, row_major(block.shape))\n        if len(found)",
        ),
        Fault(
            "a read is an element early",
            "copy",
            "(offset, offset + length * size,",
            "(offset - 4, offset - 4 + length * size,",
        ),
        Fault(
            "blocks share their place",
            "numbered views",
            "range(0, len(host), len(host) // len(origins))",
            "[0] * len(origins)",
        ),
    ],
    "writer.evaluation": [
        Fault("padding of ones", "split", "clear(out)", "out.fill(1)"),
        Fault("slabs filled in reverse", "to transposed experts", "out[:, index]", "out[:, -1 - index]"),
        Fault(
            "filled untransposed",
            "to transposed experts",
            "self.fill(source, _transposed(out))",
            "self.fill(source, out if len(set(out.shape[1:])) == 1 else _transposed(out))",
        ),
        Fault(
            "pieces filled in reverse",
            "to transposed experts",
            "for part in parts:",
            "for part in parts[::-1]:",
        ),
        Fault(
            "chunks joined in reverse",
            "from chunks",
            "else block.patches",
            "else [(place, b) for (place, _), (_, b) in zip(block.patches[::-1], block.patches)]",
        ),
        Fault("a batch reads only its first source", "split", "not fill.sources or", "True or"),
        Fault(
            "any tensors are evenly spaced",
            "uneven",
            "steps[stop - 1] == steps[start] and",
            "",
        ),
    ],
    "writer.filling": [
        Fault(
            "every window from the tensor's start",
            "small windows",
            "inner // dtype.size, (inner + length) // dtype.size",
            "0, length // dtype.size",
        ),
        Fault("every file gets the first rank's", "columns", "file.rank)", "0)"),
        Fault("a broken row is overwritten", "small windows", "offset + skipped for", "offset for"),
    ],
    "writer.numerics": [
        Fault(
            "a cast truncates",
            "cast",
            "narrowed.to(torch_dtype(target))",
            "(bits & -65536).view(torch.float32).to(torch_dtype(target))",
        ),
        Fault(
            "float16 for bfloat16",
            "cast",
            "getattr(torch, dtype.name, None)",
            "getattr(torch, dtype.name.removeprefix('b'))",
        ),
        Fault("NaNs left as they come", "cast of NaN", ".isfinite().all()", ".isfinite().all() | True"),
        Fault("an overflow goes unnoticed", "cast that overflows", "bool(overflowed.any())", "False"),
        Fault("a mean leaves a copy out", "mean", "for copy in copies[1:]", "for copy in copies[2:]"),
        Fault("a mean is rounded twice", "mean", "_round_to_odd(exact) if", "exact if"),
    ],
    "writer.executor": [
        Fault(
            "files share their window",
            "columns",
            "zip(self._outputs, self._buffers, strict=True)",
            "zip(self._outputs, [self._buffers[0]] * 2)",
        ),
        Fault("a header is left out", "copy", "if isinstance(segment, bytes):", "if False:"),
        Fault(
            "the last window is never written",
            "small windows",
            "for file in group), budget.window)",
            "for file in group), budget.window)[:-1]",
        ),
        Fault("a zip's CRC is big-endian", "to torch", '"little"', '"big"'),
    ],
    "formats.blueprint": [
        Fault(
            "a segment always from its start",
            "small windows",
            "first - self._starts[index], first",
            "0, first",
        ),
    ],
    "formats.safetensors": [
        Fault("payloads against the header's order", "copy", "*payloads])", "*payloads[::-1]])"),
    ],
    "formats.torch_writer": [
        Fault("no counters beside the weights", "to megatron's ranks", "content), *beside]", "content)]"),
        Fault("every key has the first storage", "to torch", "_tensor(str(number),", '_tensor("0",'),
        Fault("transposed strides", "to torch", "row_major(shape))", "row_major(shape)[::-1])"),
    ],
    "formats.zip_writer": [
        Fault(
            "the data starts before its header says",
            "to torch",
            "lengths + name + extra, content]",
            "lengths + name + extra[:-4], content, extra[-4:]]",
        ),
        Fault("the directory has no CRC", "to torch", "streamed or known_crc", 'b"1234"'),
    ],
    "formats.dcp_writer": [
        Fault("offsets without the gap", "to chunks", "name, end + gap,", "name, end,"),
        Fault(
            "corners with their axes swapped",
            "to chunks",
            "for start, _ in box))",
            "for start, _ in box[::-1]))",
        ),
    ],
}

_KEY_MAP = "It makes the key map, which the verifier is given too. tests/layouts holds it against consumers."
_SLOTS = "It makes the key map too. tests/formulas holds its ranks against the libraries' dequantisers."
WITHOUT_FAULTS = {
    "planning.targeting": _KEY_MAP,
    "planning.translation": _KEY_MAP,
    "planning.additions": _KEY_MAP,
    "planning.casting": _KEY_MAP,
    "planning.slots": _SLOTS,
    "planning.kept_matrices": _SLOTS,
    "planning.quantising": _SLOTS,
    "planning.quantised_output": _SLOTS,
    "planning.form_problems": "It only refuses requests.",
    "planning.metadata": "It holds no weights. tests/formats/test_metadata.py has the libraries read it.",
    "planning.accounting": "It words the key map for the report, and no weight depends on it.",
    "planning.idle_options": "It only warns of options that would do nothing, or refuses them.",
    "planning.sidecar_files": "It makes configs, which hold no weights.",
    "writer.loading": "`load` publishes nothing. tests/pipeline/test_properties.py has its reference.",
    "formats.opcodes": "It spells pickles. tests/formats/test_containers.py has torch load them.",
}
"""Modules of the writer in which no fault is planted, and why."""
