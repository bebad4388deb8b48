"""Trains a model with Lightning for three steps, and saves a checkpoint after the second.

Each job is `{"model": HF_FOLDER, "batches": FILE, "out": CHECKPOINT, "weights": FILE}`. `weights` gets those
after the third step.
"""

import json
import sys
from pathlib import Path

import pytorch_lightning as lightning
import torch
import transformers


class Module(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.net = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager", use_kernels=False
        )

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, eps=1e-4, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (10 - step) / 10)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text())["jobs"]:
        out, module = Path(job["out"]), Module(job["model"])
        saving = lightning.callbacks.ModelCheckpoint(out.parent, out.stem, every_n_train_steps=2)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=3, logger=False, callbacks=[saving])
        trainer.fit(module, torch.utils.data.DataLoader(torch.load(job["batches"]), batch_size=None))
        torch.save(module.net.state_dict(), job["weights"])
