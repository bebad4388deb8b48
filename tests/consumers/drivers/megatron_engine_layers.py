"""CPU layers in place of Transformer Engine's, which need a GPU, to build Megatron's default spec.

The spec itself is Megatron's: it decides where a norm is fused into a linear layer, which layers are split
and what a checkpoint calls them. Only the names inside a layer (`weight`, `layer_norm_weight` and
`_extra_state`) are written here, after Transformer Engine's source. Its grouped layers have no stand-in.
"""

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention


class ExtraState(torch.nn.Module):
    """Each of Transformer Engine's layers saves its FP8 state, which is empty without FP8."""

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass

    def _load_from_state_dict(self, state, prefix, *args):
        # Megatron-LM goes on when a rank's file lacks it.
        state.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state, prefix, *args)


class Norm(ExtraState, torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)


class WholeLinear(ExtraState, torch.nn.Linear):
    """A linear layer of which every rank has a copy, as latent attention's projections down are."""

    def __init__(self, input_size, output_size, *, bias, **_):
        super().__init__(input_size, output_size, bias)

    def forward(self, hidden):
        return super().forward(hidden), None


class NormAndLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, **options)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size))

    def forward(self, hidden):
        weight, epsilon = self.layer_norm_weight, self.config.layernorm_epsilon
        return super().forward(torch.nn.functional.rms_norm(hidden, weight.shape, weight, epsilon))


class Layers(LocalSpecProvider):
    def linear(self):
        return WholeLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormAndLinear

    def layer_norm(self, rms_norm=False, for_qk=False):
        return Norm


def install():
    gpt_layer_specs.TESpecProvider = Layers
    gpt_layer_specs.TENorm = Norm
    # Latent attention tells by this class whether its projections down are whole or split.
    multi_latent_attention.TELinear = WholeLinear
