"""Models of timm and diffusers under the SDPA hook. `launches` says that a kernel backend ran."""

import pytest
import torch
from diffusers import FluxTransformer2DModel, PixArtTransformer2DModel
from timm.models.vision_transformer import VisionTransformer

from ..core.sdpa_checks import assert_model_matches_pytorch


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, dtype=torch.bfloat16)


def passes(attention_calls):
    return ["forward"] * attention_calls + ["backward"] * attention_calls


def test_a_timm_vit(sdpa_hook, launches, randn):
    model = VisionTransformer(img_size=32, patch_size=8, embed_dim=128, depth=2, num_heads=2)
    images = randn(2, 3, 32, 32).requires_grad_()
    assert_model_matches_pytorch(sdpa_hook, model, lambda model, x: model(x), images)
    assert launches == passes(2)


def test_flux_with_joint_attention(sdpa_hook, launches, randn, device):
    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    )
    text, pooled, timestep = randn(2, 5, 16), randn(2, 16), randn(2).sigmoid()
    positions = torch.arange(17.0, device=device)[:, None].expand(-1, 3)

    def run(model, x):
        conditions = (y.to(x.dtype) for y in (text, pooled, timestep))
        return model(x, *conditions, txt_ids=positions[:5], img_ids=positions[5:]).sample

    assert_model_matches_pytorch(sdpa_hook, model, run, randn(2, 12, 8).requires_grad_())
    assert launches == passes(2)


def test_pixart_with_masked_cross_attention(sdpa_hook, launches, randn, device):
    model = PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=64,
        num_layers=1,
        cross_attention_dim=128,
        sample_size=8,
    )
    text, timestep = randn(2, 6, 128), torch.tensor([10, 500], device=device)
    is_text = torch.arange(6, device=device) < torch.tensor([[6], [2]], device=device)

    def run(model, x):
        sizes = dict.fromkeys(("resolution", "aspect_ratio"))
        return model(x, text.to(x.dtype), timestep, sizes, encoder_attention_mask=is_text).sample

    assert_model_matches_pytorch(sdpa_hook, model, run, randn(2, 4, 8, 8).requires_grad_())
    assert launches == passes(2)
