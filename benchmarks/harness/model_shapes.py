"""The attention of published models, by their head counts, head dims and usual lengths."""

from harness.cases import AttentionCase


def _two_way(
    label: str, batch: int, seq: int, heads: int, dim: int, keys: int = 0
) -> AttentionCase:
    return AttentionCase(dim, heads, heads, False, seq, batch, keys, label=label)


def _causal(label: str, batch: int, seq: int, heads: tuple[int, int], dim: int) -> AttentionCase:
    return AttentionCase(dim, *heads, True, seq, batch, label=label)


_VIT = _two_way("vit-b", 256, 197, 12, 64)
_FLUX = _two_way("flux", 1, 4608, 24, 128)

MODELS = (
    # Vision, and its windows.
    _VIT,
    _two_way("clip-vit-h", 128, 257, 16, 80),
    _two_way("siglip-so400m", 64, 729, 16, 72),
    _two_way("dinov2-l", 32, 1370, 16, 64),
    _two_way("swin-t", 2048, 49, 6, 32),
    _two_way("sam-h", 200, 196, 16, 80),
    _two_way("qwen2.5-vl", 512, 64, 16, 80),
    # Text encoders.
    _two_way("bert-base", 64, 512, 12, 64),
    _two_way("minilm", 512, 128, 12, 32),
    _causal("clip-text", 1024, 77, (8, 8), 64),
    # Image and video diffusion. Those with keys of their own attend to a prompt.
    _two_way("sd1.5", 8, 4096, 8, 40),
    _two_way("sd1.5", 8, 4096, 8, 40, keys=77),
    _two_way("sd1.5", 32, 256, 8, 160),
    _two_way("sdxl", 4, 4096, 10, 64),
    _two_way("sdxl", 4, 4096, 10, 64, keys=77),
    _two_way("dit-xl", 128, 256, 16, 72),
    _FLUX,
    _two_way("wan2.1-1.3b", 1, 32_760, 12, 128),
    _two_way("wan2.1-1.3b", 1, 32_760, 12, 128, keys=512),
    _two_way("cogvideox-2b", 1, 17_776, 30, 64),
    # Speech.
    _two_way("whisper-large", 16, 1500, 20, 64),
    _two_way("whisper-large", 16, 448, 20, 64, keys=1500),
    # Short prompts, and tensor-parallel shards.
    _causal("llama3-8b", 1, 512, (32, 8), 128),
    _causal("phi3-mini", 1, 1024, (32, 32), 96),
    _causal("gemma3-12b", 1, 1024, (16, 8), 256),
    _causal("llama3-8b-tp8", 1, 8192, (4, 1), 128),
    _causal("qwen2.5-7b-tp4", 1, 4096, (7, 1), 128),
    # Scores that are 4 and 8 times as large, and a trained model's.
    *(case._replace(values="times:2") for case in (_VIT, _FLUX)),
    _causal("olmo-1b", 4, 4096, (16, 16), 128)._replace(values="times:2.83"),
    _causal("recorded", 8, 2048, (36, 12), 64)._replace(values="trained"),
)
