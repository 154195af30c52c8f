"""Writes the files beside it. Run it with release 0.2.0 of fa-core and fa-linear installed.

They were written with PyTorch 2.10, so that every release that fa supports can load them.
`results.pt` holds what release 0.2.0 computed, in eager mode.
"""

from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fa_core as fa
import fa_core.distributed  # defines the ring's ops
import fa_linear

HERE = Path(__file__).parent


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def attention(q, k, v, sinks, key_range):
    options = {"window": (4, 1), "scale": 0.3, "softcap": 2.0, "deterministic": True}
    return fa.attention(q, k, v, sinks=sinks, key_range=key_range, return_lse=True, **options)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k):
    return (fa.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=True),)


def modifiers(q, k, v, bias, sinks, slopes):
    options = {"bias": bias, "sinks": sinks, "alibi_slopes": slopes.detach(), "dropout_p": 0.25}
    return fa.attention(q, k, v, causal=True, return_lse=True, **options)


def cache(q, k, v, lengths, sinks, bias, slopes, key_range):
    options = {"sinks": sinks, "bias": bias, "alibi_slopes": slopes, "key_range": key_range}
    return fa.attention_with_kvcache(
        q, k, v, lengths, window=(4, 1), scale=0.3, softcap=2.0, return_lse=True, **options
    )


def cache_append(q, k_pages, v_pages, lengths, k, v, page_table, cu_seqlens_q):
    options = {"k": k, "v": v, "page_table": page_table, "cu_seqlens_q": cu_seqlens_q}
    out = fa.attention_with_kvcache(
        q, k_pages, v_pages, lengths, causal=True, num_splits=2, **options
    )
    return (out,)


def linear(x, weight, bias, conv_state, g, beta, state, norm_weight, cu_seqlens):
    shared = {"cu_seqlens": cu_seqlens, "return_final_state": True}
    mixed, conv_state = fa_linear.causal_conv1d(
        x, weight, bias, activation="silu", initial_state=conv_state, **shared
    )
    q, k, v = mixed.unflatten(-1, (3, 2, 4)).unbind(-3)
    out, state = fa_linear.gated_delta_rule(
        q, k, v, g, beta, scale=0.7, normalize_qk=True, initial_state=state, **shared
    )
    return fa_linear.gated_rms_norm(out, v, norm_weight, eps=1e-3), conv_state, state


def linear_steps(x, weight, bias, conv_state, g, beta, state, indices):
    mixed = fa_linear.causal_conv1d_step(
        x, conv_state, weight, bias, activation="silu", state_indices=indices
    )
    q, k, v = mixed.unflatten(-1, (3, 2, 4)).unbind(-3)
    options = {"scale": 0.7, "normalize_qk": True, "state_indices": indices}
    return (fa_linear.gated_delta_rule_step(q, k, v, g, beta, state, **options),)


def training_cases():
    new = torch.randn
    qkv = new(2, 5, 4, 8), new(2, 7, 2, 8), new(2, 7, 2, 4)
    conv = new(1, 9, 24), new(24, 4), new(24), new(2, 24, 3)
    delta = -torch.rand(1, 9, 2), torch.rand(1, 9, 2), new(2, 2, 4, 4)
    return {
        attention: (*qkv, new(4), ints(1, 6).repeat(2, 5, 1)),
        varlen: (*(x[0].clone() for x in qkv), ints(0, 2, 5), ints(0, 3, 7)),
        modifiers: (*qkv, new(1, 4, 5, 7), new(4), torch.rand(4)),
        linear: (*conv, *delta, new(4), ints(0, 4, 9)),
    }


def inference_cases():
    new = torch.randn
    dense = new(2, 3, 4, 8), new(2, 7, 2, 8), new(2, 7, 2, 4), ints(5, 7)
    paged = new(3, 4, 8), new(4, 4, 2, 8), new(4, 4, 2, 4), ints(3, 5)
    conv = new(2, 24), new(24, 4), new(24), new(3, 24, 3)
    table = ints(2, 0, 3, 1).reshape(2, 2)
    return {
        cache: (*dense, new(4), new(2, 4, 3, 7), torch.rand(4), ints(1, 6).repeat(2, 3, 1)),
        cache_append: (*paged, new(3, 2, 8), new(3, 2, 4), table, ints(0, 2, 3)),
        linear_steps: (*conv, -torch.rand(2, 2), torch.rand(2, 2), new(3, 2, 4, 4), ints(2, 0)),
    }


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def fresh(inputs, gradients=False):
    return tuple(x.clone().requires_grad_(gradients and x.is_floating_point()) for x in inputs)


def with_gradients(function):
    def joint(*inputs):
        outputs = function(*inputs)
        loss = sum(x.sin().sum() for x in outputs)
        leaves = [x for x in inputs if x.requires_grad]
        return (*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True))

    return joint


def save(name, program):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths of the machine that ran this
        node.meta.pop("from_node", None)
    program.example_inputs = None
    torch.export.save(program, HERE / f"{name}.pt2")


def record(function, inputs, gradients):
    leaves = fresh(inputs, gradients)
    torch.manual_seed(1)
    outputs = (with_gradients(function) if gradients else function)(*leaves)
    return {
        "inputs": inputs,
        "outputs": [x.detach().clone() for x in outputs],
        "inputs_after": [x.detach() for x in leaves],
    }


def record_layer():
    layer = fa_linear.nn.GatedDeltaNet(8, 1, 2, 4, 4)
    with torch.no_grad():
        for weight in layer.parameters():
            weight.normal_()
        x = torch.randn(2, 6, 8)
        return {"state_dict": layer.state_dict(), "x": x, "out": layer(x)}


def main():
    assert fa.__version__ == fa_linear.__version__ == "0.2.0"
    torch.manual_seed(0)
    training, inference = training_cases(), inference_cases()
    results = {"layer": record_layer()}
    for function, inputs in training.items():
        name = function.__name__
        results[name] = record(function, inputs, gradients=True)
        save(name, torch.export.export(Program(function), fresh(inputs, True)))
        joint = make_fx(with_gradients(function))(*fresh(inputs, True))
        save(f"{name}-joint", torch.export.export(Program(joint), fresh(inputs)))
    for function, inputs in inference.items():
        name = function.__name__
        results[name] = record(function, inputs, gradients=False)
        program = torch.export.export(Program(function), fresh(inputs))
        save(f"{name}-functional", program.run_decompositions({}))
        save(name, program)
    torch.save(results, HERE / "results.pt")

    schemas = map(str, torch._C._jit_get_all_schemas())
    ours = sorted(x for x in schemas if x.startswith(("fa_core::", "fa_linear::")))
    (HERE / "schemas.txt").write_text("\n".join(ours) + "\n")


if __name__ == "__main__":
    main()
