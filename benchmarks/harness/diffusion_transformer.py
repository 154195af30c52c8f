"""The blocks of a diffusion transformer, which call SDPA as those of diffusers do."""

from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, rms_norm, scaled_dot_product_attention


class DiffusionBlock(nn.Module):
    """Full attention with normalised q and k, and an MLP, each modulated by the condition."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, width = heads, heads * head_dim
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        modulations = self.modulation(condition)[:, None].chunk(6, -1)
        for branch, first in ((self._attention, 0), (self._mlp, 3)):
            shift, scale, gate = modulations[first : first + 3]
            x = x + gate * branch(layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x

    def _attention(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k = (rms_norm(y, y.shape[-1:]) for y in (q, k))
        out = scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)))
        return self.out(out.transpose(1, 2).flatten(2))

    def _mlp(self, x: Tensor) -> Tensor:
        return self.down(gelu(self.up(x), approximate="tanh"))


class DiffusionTransformer(nn.Module):
    def __init__(self, layers: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.width = heads * head_dim
        self.blocks = nn.ModuleList(DiffusionBlock(heads, head_dim) for _ in range(layers))

    def forward(self, latents: Tensor, condition: Tensor) -> Tensor:
        """What the blocks add to the latents."""
        x = latents
        for block in self.blocks:
            x = block(x, condition)
        return x - latents
