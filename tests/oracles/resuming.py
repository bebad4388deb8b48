"""Real trainers that take two steps and save, or resume and take the third. All see the same batches."""

import copy

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.oracles import tiny_models
from tests.oracles.tiny_configs import CONFIGS

STEPS, BATCH, RATE, DECAY = 2, 6, 1e-3, 0.1
EPSILON = 1e-4
"""Where a gradient is all but zero, Adam magnifies its rounding by the rate over this."""


def config_of(name):
    return copy.deepcopy(CONFIGS[name]) | {"num_hidden_layers": 2, "use_cache": False}


def model_of(name, trained=True):
    """A model that resumes must get nothing from its initial values."""
    settings = config_of(name)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.copy_(tiny_models.values(key, parameter.shape) * trained)
    return model


def batch(step):
    return torch.randint(300, (BATCH, 8), generator=torch.Generator().manual_seed(step))


def schedule(step):
    """Trainer's linear one, over ten steps."""
    return (10 - step) / 10


def optimizer_of(model, groups=2, kind=torch.optim.AdamW, named=False):
    """With two groups, they are Trainer's."""
    chosen = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    lists = (
        [chosen]
        if groups == 1
        else [[pair for pair in chosen if (pair[1].ndim == 1) == own] for own in (False, True)]
    )
    settings = [
        {"params": pairs if named else [each for _, each in pairs], "weight_decay": decay}
        for pairs, decay in zip(lists, (DECAY, 0.0), strict=False)
    ]
    optimizer = kind(settings, lr=RATE, **({"eps": EPSILON} if kind is torch.optim.AdamW else {}))
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)


def take_steps(model, optimizer, scheduler, steps):
    for step in steps:
        model(batch(step), labels=batch(step)).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict())


def state_of(model, optimizer, scheduler, options=None):
    weights, moments = get_state_dict(model, optimizer, options=options)
    return {"model": weights, "optimizer": moments, "lr_scheduler": scheduler.state_dict(), "step": STEPS}


def train_with_torch(model, save, **settings):
    """`save` gets the model, optimizer and scheduler. Returns the weights after the third step."""
    parts = model, *optimizer_of(model, **settings)
    take_steps(*parts, range(STEPS))
    save(*parts)
    return take_steps(*parts, [STEPS])


def save_as_dcp(folder, options=None):
    def save(model, optimizer, scheduler):
        dcp.save(state_of(model, optimizer, scheduler, options), checkpoint_id=folder, no_dist=True)
        model.config.save_pretrained(folder)

    return save


def load_with_torch(model, optimizer, folder, **further):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)) | further
    dcp.load(state, checkpoint_id=folder, no_dist=not torch.distributed.is_initialized())
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state


def resume_with_torch(model, folder, **settings):
    optimizer, scheduler = optimizer_of(model, **settings)
    state = load_with_torch(model, optimizer, folder, step=0, lr_scheduler=scheduler.state_dict())
    scheduler.load_state_dict(state["lr_scheduler"])
    return take_steps(model, optimizer, scheduler, [state["step"]])


def run_trainer(model, folder, resume=None):
    """It saves `folder`/checkpoint-2. Returns the weights after the third step."""

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step > STEPS

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        max_steps=10,
        learning_rate=RATE,
        weight_decay=DECAY,
        adam_epsilon=EPSILON,
        max_grad_norm=0,
        optim="adamw_torch",
        save_steps=STEPS,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for step in range(10) for row in batch(step)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Stop])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.state_dict()


def assert_close(found, expected):
    """Between trainers, which add up their losses in other ways."""
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-6, rtol=0)
