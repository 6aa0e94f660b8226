"""SFT in searchtune and in TRL's SFTTrainer, on the same trajectories. Run rl_step.py first, for its demonstrations."""

import argparse
from pathlib import Path

from alternate import print_medians, run_interleaved

from searchtune.commands.recipe.parsing import parse_override
from searchtune.data.conversations import infer_agent_settings, read_conversations
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import SftSettings

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "runs" / "benchmark"
TRL_FASTEST = {"per_device_train_batch_size": 1, "optim": "adamw_torch_fused", "activation_checkpointing": False}


def load_workload(options):
    from searchtune.models.config import ModelConfig
    from searchtune.models.device import DeviceContext

    transcripts = read_conversations(options.data)[: options.runs * options.batch_size]
    settings = SftSettings(agent=infer_agent_settings(transcripts), runtime={"device": options.device})
    model_directory = ModelDirectory.find(options.model)
    renderer = ModelConfig(model_directory, settings.agent).chat
    sequences = [
        renderer.encode_episodes(*transcript.apply_agent_settings(settings.agent))[-1] for transcript in transcripts
    ]
    batches = [sequences[start : start + options.batch_size] for start in range(0, len(sequences), options.batch_size)]
    return model_directory, settings, DeviceContext.from_settings(settings.runtime), batches


def run_searchtune(options, timer):
    from searchtune.models.causal_lm import CausalLM
    from searchtune.training.protocol import Objective, TrainingSample
    from searchtune.training.trainer import LocalTrainer

    model_directory, settings, device_context, batches = load_workload(options)
    trainer = LocalTrainer(CausalLM(model_directory, settings.agent, device_context, settings))
    for batch in batches:
        timer.start()
        token_count = sum(len(sequence.completion_indices) for sequence in batch)
        metrics = trainer.step(
            [TrainingSample(sequence, 1 / token_count) for sequence in batch], settings.learning_rate, Objective()
        )
        timer.stop(tokens=sum(len(sequence.ids) for sequence in batch), loss=metrics["loss"])


def run_trl(options, timer):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    model_directory, settings, device_context, batches = load_workload(options)

    class TimingCallback(TrainerCallback):
        def on_step_begin(self, *_, **__):
            timer.start()

        def on_log(self, _, state, __, logs, **___):
            if "loss" in logs:
                timer.stop(
                    tokens=sum(len(sequence.ids) for sequence in batches[state.global_step - 1]), loss=logs["loss"]
                )

    rows = [
        {
            "input_ids": sequence.ids,
            "labels": [
                token if index in sequence.completion_indices else -100 for index, token in enumerate(sequence.ids)
            ],
        }
        for batch in batches
        for sequence in batch
    ]
    config = {
        "output_dir": str(OUTPUT_DIRECTORY / "trl"),
        "use_cpu": device_context.device.type == "cpu",
        "bf16": device_context.dtype == torch.bfloat16,
        "model_init_kwargs": {"dtype": "float32"},
        "max_steps": options.runs,
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": "constant",
        "max_length": None,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    config |= TRL_FASTEST | dict(map(parse_override, options.trl))
    config["gradient_accumulation_steps"] = options.batch_size // config["per_device_train_batch_size"]
    dataset = Dataset.from_list(rows)
    SFTTrainer(
        str(model_directory.path), SFTConfig(**config), train_dataset=dataset, callbacks=[TimingCallback()]
    ).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=OUTPUT_DIRECTORY / "sft")
    parser.add_argument("--data", type=Path, default=OUTPUT_DIRECTORY / "demos.jsonl")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--runs", type=int, default=3, help="steps per implementation, interleaved")
    parser.add_argument("--trl", action="append", default=[], metavar="KEY=VALUE", help="change an SFTConfig field")
    print_medians(run_interleaved({"searchtune": run_searchtune, "trl": run_trl}, parser.parse_args()))
