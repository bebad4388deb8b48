"""Small causal convolutional tokenizers with the real compression factors, traced like released ones."""

import warnings
from collections import OrderedDict

import torch
from torch import nn

from shardflow.tokenizer import tokenizer_config
from tests.checkpoints import distinct

MEAN, STD = distinct("mean", (256,)), distinct("std", (256,)).abs() + 0.5


class Down(nn.Module):
    """The first frame is repeated, so that it fills a latent frame alone."""

    def __init__(self, channels, time, space):
        super().__init__()
        self.time, self.conv = time, nn.Conv3d(3, channels, (time, space, space), (time, space, space))

    def forward(self, video):
        video = video * torch.ones(1).to(video.dtype)  # as in NVIDIA's wavelets, a cast that tracing fixes
        return self.conv(torch.cat([video[:, :, :1]] * (self.time - 1) + [video], 2))


class Up(nn.Module):
    def __init__(self, channels, outputs, time, space):
        super().__init__()
        self.time, self.norm = time, nn.Conv3d(channels, channels, 1)
        self.conv_out = nn.ConvTranspose3d(channels, outputs, (time, space, space), (time, space, space))

    def forward(self, latent):
        return self.conv_out(self.norm(latent))[:, :, self.time - 1 :]


class Distribution(nn.Module):
    def forward(self, latent):
        return latent, (latent.mean(), latent.std())


class Levels(nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.register_buffer("levels", torch.tensor(levels).view(1, -1, 1, 1, 1))
        self.register_buffer("basis", torch.tensor([1, *levels[:-1]]).cumprod(0).view(1, -1, 1, 1, 1))


class Quantiser(Levels):
    def forward(self, latent):
        digits = (latent.sigmoid() * (self.levels - 1)).round()
        return (digits.long() * self.basis).sum(1), digits, latent.mean()


class Dequantiser(Levels):
    def forward(self, indices):
        return (indices.unsqueeze(1) // self.basis % self.levels).float()


class Network(nn.Module):
    """Built from a config, with the halves and names of NVIDIA's classes."""

    def __init__(
        self, spatial_compression, temporal_compression, out_channels, levels=None, latent_channels=6, **rest
    ):
        super().__init__()
        self.levels, self.encoder = levels, Down(latent_channels, temporal_compression, spatial_compression)
        self.post_quant_conv = nn.Conv3d(latent_channels, 4, 1)
        self.decoder = Up(4, out_channels, temporal_compression, spatial_compression)

    def encoder_jit(self):
        return nn.Sequential(self.encoder, Quantiser(self.levels) if self.levels else Distribution())

    def decoder_jit(self):
        first = {"inv_quant": Dequantiser(self.levels)} if self.levels else {}
        return nn.Sequential(OrderedDict(first, post_quant_conv=self.post_quant_conv, decoder=self.decoder))


def clip(frames=9, height=32, width=48):
    return distinct("clip", (1, 3, frames, height, width)).tanh()


def save_tokenizer(parent, model, seed=0, dtype=torch.float32):
    """Returns the folder, and the eager network that it was traced from."""
    torch.manual_seed(seed)
    folder, network = (
        parent / f"Cosmos-Tokenize1-{model}",
        Network(**tokenizer_config(model)).eval().to(dtype),
    )
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(network.encoder_jit(), clip().to(dtype)).save(folder / "encoder.jit")
        torch.jit.trace(network.decoder_jit(), network.encoder_jit()(clip().to(dtype))[0]).save(
            folder / "decoder.jit"
        )
    if model.startswith("CV"):
        torch.save((MEAN, STD), folder / "mean_std.pt")
    return folder, network
