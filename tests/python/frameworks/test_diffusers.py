"""A small Flux transformer of `diffusers`, which attends over text and image, under `enable()`."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import stock
from checks import either_device

diffusers = pytest.importorskip("diffusers")

IMAGE_SIDE, TEXT_TOKENS = 14, 27


def step(dtype, device):
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 28, 28),
    )
    model = stock.round_parameters(model, dtype).to(device)
    image, noise, text, pooled = (
        torch.randn(2, *shape).bfloat16().to(device, dtype)
        for shape in ((IMAGE_SIDE**2, 16), (IMAGE_SIDE**2, 16), (TEXT_TOKENS, 32), (32,))
    )
    side = torch.arange(IMAGE_SIDE, device=device)
    predicted = model(
        hidden_states=image + noise,
        encoder_hidden_states=text,
        pooled_projections=pooled,
        timestep=torch.tensor([0.25, 0.5], device=device),
        img_ids=torch.cartesian_prod(side[:1], side, side),
        txt_ids=torch.zeros(TEXT_TOKENS, 3, device=device),
    ).sample
    loss = torch.nn.functional.mse_loss(predicted.float(), noise.float())
    loss.backward()
    return {"loss": loss.item()} | stock.gradients(model)


@either_device
def test_flux_has_stocks_loss_and_gradients(device):
    with stock.every_call_served(device, 3, 3):
        ours = step(torch.bfloat16, device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN's gradients are far off in torch 2.11.
        theirs = step(torch.bfloat16, device)
    stock.assert_as_accurate(ours, theirs, step(torch.float32, device))
