"""A tiny diffusion transformer under the names of Cosmos-Predict1, and what NVIDIA's script makes of it."""

import hashlib

from tests.checkpoints import bits
from tests.oracles.tiny_models import values

WIDTH, HEAD, CONTEXT = 64, 8, 24
BUFFERS = ("net.pos_embedder.seq", "logvar.0.freqs", "logvar.0.phases")
# Of the ranks that `native_to_tp` gives for `state()`, in cosmos-transfer1 5005e82, by their number.
NVIDIAS_DIGESTS = {2: "fd160e0ab9155399", 8: "8526bb6844c1f0be"}


def state(salt=""):
    shapes = dict.fromkeys(BUFFERS, (16,)) | {"net.x_embedder.proj.1.weight": (WIDTH, 20)}
    for block in (f"net.blocks.block{number}.blocks" for number in range(2)):
        for part, context in ((0, WIDTH), (1, CONTEXT)):
            attention = f"{block}.{part}.block.attn"
            shapes |= {f"{attention}.to_{name}.0.weight": (WIDTH, WIDTH) for name in ("q", "out")}
            shapes |= {f"{attention}.to_{name}.0.weight": (WIDTH, context) for name in "kv"}
            shapes |= {f"{attention}.to_{name}.1.weight": (HEAD,) for name in "qk"}
        shapes[f"{block}.2.block.layer1.weight"] = (4 * WIDTH, WIDTH)
        shapes[f"{block}.2.block.layer2.weight"] = (WIDTH, 4 * WIDTH)
        shapes[f"{block}.2.adaLN_modulation.1.weight"] = (8, WIDTH)
    return {key: values(salt + key, shape).bfloat16() for key, shape in shapes.items()}


def digest(ranks):
    found = hashlib.sha256()
    for rank in ranks:
        for key, tensor in rank.items():
            _, shape, data = bits(tensor)
            found.update(f"{key}{list(shape)}".encode() + data)
    return found.hexdigest()[:16]
