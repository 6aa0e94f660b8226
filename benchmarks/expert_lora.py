"""One MoE layer with LoRA on its experts: peft's forward and backward pass, against `models.experts`."""

import argparse
import time

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from searchtune.models.experts import PROJECTION_NAMES, replace_expert_forwards


def measure_pass(model, inputs):
    """Return the gradient, the bytes saved for the backward pass besides parameters, and the CPU seconds."""
    sizes, parameters = {}, [weight for weight in model.parameters() if weight.requires_grad]

    def record_size(saved):
        sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()

    start = time.process_time()
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda saved: saved):
        loss = model.mlp(inputs).square().sum()
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, [inputs, *parameters])])
    seconds = time.process_time() - start
    for weight in model.parameters():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return gradient, sum(sizes.values()), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=16, help="Qwen3-30B-A3B has 128, of the same size")
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    config = Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=arguments.experts)
    config._experts_implementation = "grouped_mm"
    model = nn.ModuleDict({"mlp": Qwen3MoeSparseMoeBlock(config)})
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.02)
    targets = [f"experts.{name}" for name in PROJECTION_NAMES]
    inject_adapter_in_model(
        LoraConfig(r=32, target_modules=[], target_parameters=targets, init_lora_weights=False), model
    )
    inputs = torch.randn(1, arguments.tokens, config.hidden_size, requires_grad=True)
    expected, *peft_costs = measure_pass(model, inputs)
    replace_expert_forwards(model)
    gradient, *costs = measure_pass(model, inputs)
    for name, (saved_bytes, seconds) in (("peft", peft_costs), ("searchtune", costs)):
        print(f"{name}: {saved_bytes / 1e6:.0f} MB saved for the backward pass, {seconds:.2f} CPU seconds")
    print(f"relative difference of the gradients: {(gradient - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    main()
