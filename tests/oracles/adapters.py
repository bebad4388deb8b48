"""Adapters that peft saves, and what its own merge makes of them."""

import copy

import torch


def trained(model, **settings):
    """A new adapter changes nothing, so all that would be trained gets noise."""
    import peft

    torch.manual_seed(1)
    adapted = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)
    )
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return adapted


def merged_by_peft(model, *adapters):
    import peft

    model = copy.deepcopy(model)
    for adapter in adapters:
        model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return model


def assert_within_one_unit(found, expected, base):
    """A unit in the last place of the largest of the weight, its update and their sum. Where those two nearly
    cancel, peft's own roundings are that large: it rounds the update of an embedding or of experts first."""
    assert sorted(found) == sorted(expected)
    for key, theirs in expected.items():
        ours, before = found[key], base.get(key)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), key
        if before is None or before.shape != theirs.shape:
            before = torch.zeros_like(theirs)
        if not theirs.is_floating_point():
            assert torch.equal(ours, theirs), key
            continue
        terms = torch.stack([theirs.double(), before.double(), theirs.double() - before.double()])
        unit = torch.finfo(theirs.dtype).eps * terms.abs().amax(0).log2().floor().exp2()
        assert ((ours.double() - theirs.double()).abs() <= unit).all(), key
