"""What the sweep runs. Each scenario gives a run for our model and one for stock eager."""

import inspect

import torch

from .tiny import FRAMES, tokens

LENGTHS = (5, 7)


def outputs_of(model, **inputs):
    """The first result: logits, or else hidden states."""
    torch.manual_seed(3)  # some models hide patches at random
    result = model(**inputs)
    for name in ("logits", "last_hidden_state"):
        if torch.is_tensor(getattr(result, name, None)):
            return getattr(result, name)
    values = result.values() if isinstance(result, dict) else [result]
    values = [x[-1] if isinstance(x, list | tuple) and x else x for x in values]
    return next(x for x in values if torch.is_tensor(x) and x.is_floating_point() and x.ndim)


def with_gradients(model, outputs):
    model.zero_grad()
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    (outputs.nan_to_num(neginf=0) * weights).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"outputs": outputs.detach(), **gradients}


def _text_only(inputs, input_ids):
    """The inputs around other tokens, without the image that had its place in the old ones."""
    if inputs["input_ids"].shape[1] != sum(LENGTHS):
        inputs = {name: x for name, x in inputs.items() if name == "decoder_input_ids"}
    return {**{name: x[: len(input_ids)] for name, x in inputs.items()}, "input_ids": input_ids}


def _padding(inputs, side):
    mask = torch.ones_like(inputs["input_ids"])
    mask[1, slice(5) if side == "left" else slice(-5, None)] = 0
    return mask


def forward(inputs):
    def run(model):
        with torch.no_grad():
            return {"outputs": outputs_of(model, **inputs)}

    return run, run


def backward(inputs):
    def run(model):
        return with_gradients(model, outputs_of(model, **inputs))

    return run, run


def few_tokens(inputs):
    """As many as an encoded mask may have columns, so that it would broadcast."""

    @torch.no_grad()
    def run(model):
        return {n: outputs_of(model, **_text_only(inputs, tokens(2, n))) for n in (4, 5, 6)}

    return run, run


def padding(side):
    def scenario(inputs):
        mask = _padding(inputs, side)

        def run(model):
            outputs = outputs_of(model, **inputs, attention_mask=mask)
            is_per_token = outputs.shape[:2] == mask.shape
            return with_gradients(model, outputs[mask.bool()] if is_per_token else outputs)

        return run, run

    return scenario


def padded_sound(inputs):
    sound = inputs.get("input_values", inputs.get("input_features"))
    frames = sound.shape[1] if sound.ndim == 3 and sound.shape[1] == FRAMES else sound.shape[-1]
    mask = (torch.arange(frames) < torch.tensor([[frames], [frames * 2 // 3]])).long()

    def run(model):
        outputs = outputs_of(model, **inputs, attention_mask=mask)
        target = inputs.get("decoder_input_ids")
        if outputs.ndim > 2 and (target is None or outputs.shape[1] != target.shape[1]):
            real_frames = outputs.shape[1] * 2 // 3
            outputs = torch.cat([outputs[0], outputs[1, :real_frames]])
        return with_gradients(model, outputs)

    return run, run


def odd_positions(inputs):
    input_ids = tokens(2, 12)
    positions = torch.stack([torch.arange(12) // 2, torch.arange(12) * 5 % 12])
    given = {"position_ids": positions, "attention_mask": torch.ones_like(input_ids)}
    return forward({**_text_only(inputs, input_ids), **given})


def packing(**options):
    def scenario(inputs):
        input_ids = tokens(1, sum(LENGTHS))
        positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]

        def run(model):
            given = {**_text_only(inputs, input_ids), "position_ids": positions, **options}
            return with_gradients(model, outputs_of(model, **given))

        def alone(model):
            pieces = zip(input_ids.split(LENGTHS, 1), positions.split(LENGTHS, 1), strict=True)
            parts = [
                outputs_of(model, **_text_only(inputs, part), position_ids=own)
                for part, own in pieces
            ]
            if model.config.is_encoder_decoder:
                return {}  # no result is right, since the decoder would see both
            if [part.shape[1] for part in parts] != list(LENGTHS):
                raise NotImplementedError("its results are not token by token")
            return with_gradients(model, torch.cat(parts, 1))

        return run, alone

    return scenario


def generation(cache):
    def scenario(inputs):
        given = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
        if "input_ids" in inputs:
            given["attention_mask"] = _padding(inputs, "left")

        def run(model):
            result = model.generate(
                **given,
                max_new_tokens=3,
                do_sample=False,
                num_beams=1,
                # Forced, so that rounding cannot fork the two runs.
                prefix_allowed_tokens_fn=lambda row, seen: [8 + row + len(seen) % 50],
                forced_eos_token_id=None,
                output_logits=True,
                return_dict_in_generate=True,
                disable_compile=True,
                **({"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}),
                **({} if cache is None else {"cache_implementation": cache}),
            )
            return {"outputs": torch.stack(result.logits)}

        return run, run

    return scenario


def of(model, inputs):
    """The scenarios that the model has the inputs for. The first word names their kind."""
    scenarios = {"forward": forward, "backward": backward}
    if "input_ids" in inputs:
        boundaries = torch.tensor([0, LENGTHS[0], sum(LENGTHS)], dtype=torch.int32)
        flattened = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries}
        has_cache = "use_cache" in inspect.signature(model.forward).parameters
        scenarios |= {
            "forward of a few tokens": few_tokens,
            "forward with odd positions": odd_positions,
            "padding on the left": padding("left"),
            "padding on the right": padding("right"),
            "packing by positions": packing(),
            "packing by boundaries": packing(**flattened, max_length_q=7, max_length_k=7),
            **({"packing without a cache": packing(use_cache=False)} if has_cache else {}),
        }
    elif "input_values" in inputs or "input_features" in inputs:
        scenarios["padding of sound"] = padded_sound
    if model.can_generate():
        scenarios |= {"generation": generation(None), "generation static": generation("static")}
    return {name: scenario(inputs) for name, scenario in scenarios.items()}
