"""Record a trained model's q, k, v and output gradient, for the benchmarks' "trained" values.

It downloads SmolLM2-135M-Instruct, and takes one KV group from each of two layers. The text is from
Python's language reference.
"""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
from harness.inputs import ACTIVATIONS
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL, TOKENS, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, (1, 20)


def main() -> None:
    recorded = []

    def attention(module, q, k, v, *arguments, **options):
        out, weights = sdpa_attention_forward(module, q, k, v, *arguments, **options)
        if module.layer_idx in LAYERS:
            group = q.shape[1] // k.shape[1]
            heads = (q[0, :group], k[0, :1], v[0, :1])
            recorded.append(([x.detach().transpose(0, 1) for x in heads], out, group))
        return out, weights

    AttentionInterface.register("recording", attention)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation="recording", dtype=torch.float32
    )
    text = AutoTokenizer.from_pretrained(MODEL)(topics["compound"], return_tensors="pt")
    tokens = text.input_ids[:, :TOKENS]
    loss = model(tokens, labels=tokens).loss
    douts = torch.autograd.grad(loss, [out for _, out, _ in recorded])
    layers = [
        [*qkv, dout[0, :, :group]] for (qkv, _, group), dout in zip(recorded, douts, strict=True)
    ]
    ACTIVATIONS.parent.mkdir(parents=True, exist_ok=True)
    torch.save([torch.cat(parts, 1).bfloat16() for parts in zip(*layers, strict=True)], ACTIVATIONS)


if __name__ == "__main__":
    main()
