"""Trains a model with Lightning for three steps, and saves a checkpoint after the second.

Each job is `{"model": HF_FOLDER, "batches": FILE, "out": CHECKPOINT, "weights": FILE}`. `weights` gets those
after the third step. With "averaged", Lightning keeps an EMA. If the request has `"ranks": 2`, they shard
the model with FSDP2, and the checkpoint is a folder.
"""

import json
import os
import sys
from pathlib import Path

import pytorch_lightning as lightning
import ranks
import torch
import transformers
from pytorch_lightning.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.net = transformers.AutoModelForCausalLM.from_pretrained(
            job["model"], attn_implementation="eager", experts_implementation="eager", use_kernels=False
        )

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, eps=1e-4, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (10 - step) / 10)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_batch_end(self, *_):
        weights = get_model_state_dict(self.net, options=StateDictOptions(full_state_dict=True))
        if self.global_rank == 0:
            torch.save(weights, self.job["weights"])


class ShardedModule(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def work(rank, world, init_method, jobs):
    if world > 1:
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1"
        )
        torch.distributed.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)
    for job in jobs:
        out = Path(job["out"])
        callbacks = [lightning.callbacks.EMAWeightAveraging(decay=0.5)] if "averaged" in job else []
        callbacks.append(lightning.callbacks.ModelCheckpoint(out.parent, out.stem, every_n_train_steps=2))
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=world,
            strategy=ModelParallelStrategy(world, 1) if world > 1 else "auto",
            use_distributed_sampler=False,
            max_steps=3,
            logger=False,
            callbacks=callbacks,
        )
        batches = torch.utils.data.DataLoader(torch.load(job["batches"]), batch_size=None)
        trainer.fit((ShardedModule if world > 1 else Module)(job), batches)


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    ranks.spawn(work, request["ranks"], request["jobs"], start_method="fork")
