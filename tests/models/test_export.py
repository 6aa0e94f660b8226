"""Quantized checkpoints load with their scales, and an export behaves as its model did."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import searchtune
from searchtune import InputError
from tests.support.models import load_causal_lm, load_reference_model, make_adapter, make_model

TOKEN_IDS = torch.arange(5, 205)[None]
BLOCK_SIZE = 4


def compute_logits(model):
    with torch.no_grad():
        return model(input_ids=TOKEN_IDS).logits.float()


def update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def quantize_to_fp8(plain_directory, fp8_directory):
    """Write an FP8 copy, and round the plain model to the values that the copy represents."""
    shutil.copytree(plain_directory, fp8_directory)
    plain, quantized = (load_file(plain_directory / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if name.endswith("_proj.weight") and "visual" not in name]:
        row_count, column_count = plain[name].shape
        blocks = plain[name].view(row_count // BLOCK_SIZE, BLOCK_SIZE, column_count // BLOCK_SIZE, BLOCK_SIZE)
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        values = (blocks / scales).to(torch.float8_e4m3fn)
        quantized |= {name: values.view(row_count, column_count), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
        plain[name] = (values.float() * scales).view(row_count, column_count)
    for tensors, directory in ((plain, plain_directory), (quantized, fp8_directory)):
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK_SIZE] * 2}
    update_config(fp8_directory, quantization_config=quantization)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_fp8_scales_are_applied_on_a_gpu_that_supports_fp8(tmp_path, monkeypatch, family):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    plain, fp8 = make_model(tmp_path / "plain", family), tmp_path / "fp8"
    quantize_to_fp8(plain, fp8)
    expected = compute_logits(load_reference_model(plain))
    loaded = load_causal_lm(fp8, trainable=False).model
    for name, weight in load_reference_model(plain).named_parameters():
        assert torch.equal(loaded.get_parameter(name), weight), name
    outputs = (
        searchtune.export(fp8, tmp_path / "export", precision="fp32"),
        searchtune.merge([plain, fp8], tmp_path / "merged"),
    )
    for directory in outputs:
        assert "quant" not in (directory / "config.json").read_text()
        assert torch.allclose(compute_logits(load_reference_model(directory)), expected, atol=1e-4)


def test_unsupported_quantization_is_rejected_by_name(tiny, tmp_path):
    awq, unmarked = (shutil.copytree(tiny, tmp_path / name) for name in ("awq", "unmarked"))
    update_config(awq, quantization_config={"quant_method": "awq", "bits": 4})
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    save_file(load_file(tiny / "model.safetensors") | scale, unmarked / "model.safetensors", {"format": "pt"})
    for directory, message in ((awq, "quantized with awq"), (unmarked, "up_proj.weight_scale")):
        with pytest.raises(InputError, match=message):
            load_causal_lm(directory)


@pytest.mark.parametrize(("lora_b_scale", "dtype"), [(1, torch.bfloat16), (1e-3, torch.float32)])
def test_export_preserves_the_adapter_update(tmp_path, lora_b_scale, dtype):
    base = make_model(tmp_path / "base")
    load_reference_model(base).bfloat16().save_pretrained(base)
    adapter_file = make_adapter(base, tmp_path / "adapter") / "adapter_model.safetensors"
    factors = load_file(adapter_file)
    save_file(
        {name: factor * (lora_b_scale if "lora_B" in name else 1) for name, factor in factors.items()}, adapter_file
    )
    exported = searchtune.export(adapter_file.parent, tmp_path / "export")

    before, evaluated, after = (
        compute_logits(load_reference_model(path)) for path in (base, adapter_file.parent, exported)
    )
    assert (after - evaluated).norm() < 0.1 * (evaluated - before).norm()
    assert AutoModelForCausalLM.from_pretrained(exported).dtype == dtype


def test_an_export_that_needs_fp32_is_not_rounded_on_load(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("searchtune.models.export.MAX_KL", 0)
    monkeypatch.setattr("searchtune.models.device.is_bf16_faster", lambda device: True)
    exported = searchtune.export(tiny, tmp_path / "export")
    dtypes = [
        load_causal_lm(directory, trainable=False, precision=precision).model.dtype
        for directory, precision in ((tiny, "auto"), (exported, "auto"), (exported, "bf16"))
    ]
    assert dtypes == [torch.bfloat16, torch.float32, torch.bfloat16]
