"""A UNet and EnCodec convert whole, and keep their outputs."""

import copy

import torch
import transformers
from torch import nn

import fewbits as fb
from tiny_models import assert_close, decoded

CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d, nn.Conv2d, nn.ConvTranspose2d)


def decibels(found, expected):
    return 20 * torch.log10(expected.norm() / (found - expected).norm()).item()


def convolutions_of(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, CONVOLUTIONS)}


def block(layer):
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels, momentum=1), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()
        pairs = list(zip((3, *widths), widths, strict=False))
        self.down = nn.ModuleList(block(nn.Conv2d(a, b, 3, padding=1)) for a, b in pairs)
        self.up = nn.ModuleList(block(nn.ConvTranspose2d(b, a, 4, 2, 1)) for a, b in pairs[:0:-1])
        self.mix = nn.ModuleList(block(nn.Conv2d(b, a, 3, padding=1)) for a, b in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, mix in zip(self.up, self.mix, strict=True):
            x = mix(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


@torch.no_grad()
def test_a_unet(device):
    torch.manual_seed(0)
    model, x = UNet().to(device), torch.randn(4, 3, 16, 16, device=device)
    model(x)
    expected = copy.deepcopy(model.eval()).double()(x.double())
    folded = fb.nn.fold(model)
    assert len(folded.folded) == 7 and not folded.left
    assert_close(model(x), expected.float())
    summary = fb.nn.convert(model, "int8:row")
    assert set(summary.converted) == convolutions_of(model) and not summary.left
    assert summary.bytes_after < 0.26 * folded.bytes_before
    assert_close(model(x), decoded(model).double()(x.double()).float())
    # Each of the eight layers adds an error at about -46 dB, and its input one at about -42 dB.
    assert decibels(model(x), expected) > 35
    fb.nn.convert(model, activations="uint8:zp")
    assert set(fb.nn.calibrate(model, [x]).activations) == convolutions_of(model)
    assert decibels(model(x), expected) > 28
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@torch.no_grad()
def test_encodec(tmp_path, device):
    torch.manual_seed(0)
    sizes = {"num_filters": 8, "hidden_size": 16, "codebook_dim": 16, "codebook_size": 16}
    config = transformers.EncodecConfig(
        **sizes, upsampling_ratios=[4, 2], num_lstm_layers=1, target_bandwidths=[24.0]
    )
    model, x = transformers.EncodecModel(config).eval(), torch.randn(2, 1, 200, device=device)
    for layer in model.to(device).quantizer.layers:
        layer.codebook.embed.normal_(std=0.1)
    floats = copy.deepcopy(model).double()
    summary = fb.nn.convert(model, "int8:row")
    assert set(summary.converted) == set(summary.folded) == convolutions_of(model)
    assert all(".lstm." in name for name in summary.left)
    # A code may flip on any small error, so each half is compared on the same input.
    latents = floats.encoder(x.double())
    assert decibels(model.encoder(x), latents) > 35
    assert decibels(model.decoder(latents.float()), floats.decoder(latents)) > 35
    model.save_pretrained(tmp_path)
    for load in (fb.nn.from_pretrained, transformers.EncodecModel.from_pretrained):
        twin = load(tmp_path, device_map=device)
        assert torch.equal(twin(x).audio_values, model(x).audio_values)
