"""Each checkpoint is held to transformers on a twin that has the same weights as plain floats."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny_llama
from support.tiny_llama import TOKENS, logits_in_steps
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import snell.llm

GROUP = 32


def words(codes, bits, order=None):
    """Packed along the last dim, from the lowest bits up."""
    fields = codes.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)].long()
    return (fields << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def integers(shape, bits, groups):
    """Codes, zeros, scales, and the matrix that they stand for."""
    rows, columns = shape
    codes = torch.randint(0, 1 << bits, shape)
    zeros = torch.randint(-1, 2, (rows, columns // GROUP)) + (1 << bits - 1)
    scales = ((torch.rand(zeros.shape) + 1) / (4 << bits)).half()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(shape):
    codes, zeros, scales, matrix = integers(shape, 4, torch.arange(shape[1]) // GROUP)
    qweight, qzeros = (words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, matrix


def gptq(shape, bits=4, order=torch.arange):
    codes, zeros, scales, matrix = integers(shape, bits, groups := order(shape[1]) // GROUP)
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits)}
    return parts | {"scales": scales.T, "g_idx": groups.int()}, matrix


def compressed(shape):
    codes, zeros, scales, matrix = integers(shape, 4, torch.arange(shape[1]) // GROUP)
    parts = {"packed": words(codes, 4), "zero_point": words(zeros.T, 4).T, "scale": scales}
    return {f"weight_{x}": y for x, y in (parts | {"shape": torch.tensor(shape)}).items()}, matrix


def fp8(shape, tile, name="weight_scale"):
    codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
    scales = (torch.rand([-(-n // size) for n, size in zip(shape, tile, strict=True)]) + 1) / 500
    each = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    return {"weight": codes, name: scales}, codes.float() * each[: shape[0], : shape[1]]


def tensors(form, bits):
    groups = {"group_0": {"weights": {"num_bits": bits}}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def blocks(*tile):
    config = {"quant_method": "fp8", "weight_block_size": list(tile)}
    return config, lambda shape: fp8(shape, tile, "weight_scale_inv")


FORMS = {
    "awq": ({"quant_method": "awq", "bits": 4, "version": "gemm"}, awq),
    "gptq": ({"quant_method": "gptq", "bits": 4}, gptq),
    "gptq of 8 bits": ({"quant_method": "gptq", "bits": 8}, lambda x: gptq(x, 8)),
    "gptq of 2 bits": ({"quant_method": "gptq", "bits": 2}, lambda x: gptq(x, 2)),
    "gptq by activation": ({"quant_method": "gptq"}, lambda x: gptq(x, order=torch.randperm)),
    "compressed": (tensors("pack-quantized", 4), compressed),
    "fp8 by rows": (tensors("float-quantized", 8), lambda x: fp8(x, (1, x[1]))),
    "fp8 whole": ({"quant_method": "fp8"}, lambda x: fp8(x, x)),
    "fp8 in tiles": blocks(48, 32),
    "fp8 in ragged tiles": blocks(40, 40),
}


def twins(folder, config, quantised, **settings):
    """`quantised` takes a name and a shape, and gives what is stored and what that stands for."""
    packed, plain = (tiny_llama.write(folder / x, **settings) for x in ("packed", "plain"))
    stored, floats = (load_file(x / "model.safetensors") for x in (packed, plain))
    for name in list(stored):
        if found := quantised(name, stored[name].shape):
            del stored[name]
            stored |= found[0]
            floats[name] = found[1]
    for own, path in ((stored, packed), (floats, plain)):
        save_file({name: x.contiguous() for name, x in own.items()}, path / "model.safetensors")
    tiny_llama.edit(packed / "config.json", quantization_config=config)
    return packed, tiny_llama.logits(plain, TOKENS[:31])[29:]


def linears(form):
    config, pack = FORMS[form]

    def quantised(name, shape):
        if name.endswith("_proj.weight"):
            parts, matrix = pack(tuple(shape))
            return {name.removesuffix("weight") + x: y for x, y in parts.items()}, matrix
        return None

    return config, quantised


def require_close(folder, wanted, device):
    """By default, activations are rounded to 8 bits as they are for any quantised weights."""
    for quant, most in (("none", 1e-3), ("auto", 0.05)):
        model = snell.llm.load(folder, quant=quant, device=device, context=32, draft="none")
        error = logits_in_steps(model, [30, 31]) - wanted
        assert np.linalg.norm(error) < most * np.linalg.norm(wanted)


DEVICES = pytest.mark.parametrize(
    "device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)]
)


@DEVICES
@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_has_the_logits_of_the_weights_that_it_stands_for(form, device, tmp_path):
    require_close(*twins(tmp_path, *linears(form)), device)


def test_so_has_one_that_is_traced(tmp_path):
    require_close(*twins(tmp_path, *linears("awq"), family="olmo2"), "reference")


@DEVICES
def test_experts_in_mxfp4(device, tmp_path):
    def quantised(name, shape):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        each = shape[0], shape[2], shape[1] // 32
        codes, scales = torch.randint(256, (*each, 16)).byte(), torch.randint(121, 124, each).byte()
        matrix = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
        return {f"{name}_blocks": codes, f"{name}_scales": scales}, matrix

    settings = tiny_llama.NEWER["gpt_oss"] | {"family": "gpt_oss", "num_experts_per_tok": 6}
    require_close(*twins(tmp_path, {"quant_method": "mxfp4"}, quantised, **settings), device)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "sets quant_method to 'bitsandbytes'"),
        ({"bits": 3}, "sets bits to 3"),
        ({"bits": 8}, "doesn't fit its scales"),
    ],
)
def test_another_form_is_refused_by_name(changes, message, tmp_path):
    config, quantised = linears("gptq")
    with pytest.raises(snell.ModelError, match=message):
        snell.llm.load(twins(tmp_path, config | changes, quantised)[0], device="reference")
