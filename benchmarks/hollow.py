"""A model at its default config's full size, in a sparse file with the keys of `save_pretrained`.

python -m benchmarks.hollow FOLDER MODEL_TYPE CLASS [CONFIG_FIELDS_AS_JSON]
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion


def save_without_values(folder: Path, model_type: str, class_name: str, fields: str = "{}") -> Path:
    config = transformers.AutoConfig.for_model(model_type, architectures=[class_name], **json.loads(fields))
    with torch.device("meta"):
        model = getattr(transformers, class_name)(config)
    header, end = {}, 0
    for key, tensor in revert_weight_conversion(model, model.state_dict()).items():
        start, end = end, end + 2 * tensor.numel()
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    model.config.save_pretrained(folder)
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


if __name__ == "__main__":
    save_without_values(Path(sys.argv[1]), *sys.argv[2:])
