"""Loading a directory executes no code from it. Every payload here would only create the empty file `marker`."""

import json
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import searchtune
from searchtune import InputError
from searchtune.utils.plugins import load_plugin
from tests.stored.make import CPU, RL, FixedResultSearch
from tests.support.paths import STORED

CODE = "from pathlib import Path\nPath('marker').touch()\nclass Payload: pass\n"


class PicklePayload:
    def __reduce__(self):
        return exec, (CODE,)


@pytest.fixture(autouse=True)
def marker_check(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("the user was asked to trust the directory"))
    for directory in (".", "model", "preference/model"):
        Path(directory, "payload.py").write_text(CODE)
    yield
    assert not Path("marker").exists()


def update_json(file, **fields):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | fields))


def ask_model(model):
    return searchtune.ask("Colour 1?", model, FixedResultSearch(), runtime=CPU).response


def test_payloads_create_the_marker_when_executed():
    for run in (lambda: pickle.loads(pickle.dumps(PicklePayload())), lambda: load_plugin("payload.py:Payload")):
        run()
        Path("marker").unlink()


@pytest.mark.parametrize(
    ("directory", "pickle_name"), [("model", "pytorch_model.bin"), ("adapter", "adapter_model.bin")]
)
def test_pickled_weights_are_not_opened(directory, pickle_name):
    torch.save(PicklePayload(), Path(directory, pickle_name))
    assert ask_model(directory)
    next(Path(directory).glob("*.safetensors")).rename(Path(directory, "decoy.safetensors"))
    with pytest.raises(InputError, match="safetensors"):
        ask_model(directory)


def test_pickle_named_in_the_config_is_rejected():
    torch.save(PicklePayload(), "model/adapter_model.bin")
    update_json("model/config.json", transformers_weights="adapter_model.bin")
    with pytest.raises(InputError, match="cannot load the model"):
        ask_model("model")


def test_checkpoints_neither_write_nor_read_pickles():
    optimizer = Path("rl/checkpoints/step-000002/optimizer")
    for name in (".metadata", "__0.metadata", "__0_0.distcp"):
        (optimizer / name).write_bytes(pickle.dumps(PicklePayload()))
    Path("outside.txt").write_text("unchanged")
    state = optimizer.with_name("trainer_state.json")
    update_json(state, log_bytes=json.loads(state.read_text())["log_bytes"] | {"../outside.txt": 0})
    searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=3, **RL)
    suffixes = {file.suffix for file in Path("rl/checkpoints/step-000003").rglob("*") if file.is_file()}
    assert suffixes == {".json", ".jinja", ".safetensors"} and Path("outside.txt").read_text() == "unchanged"


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", {"model_type": "custom", "auto_map": {"AutoConfig": "payload.Payload"}}),
        ("config.json", {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "payload.Payload"}}),
        ("searchtune.json", {"agent": {"tools": ["payload.py:Payload"]}}),
        (
            "tokenizer_config.json",
            {"tokenizer_class": "Payload", "auto_map": {"AutoTokenizer": [None, "payload.Payload"]}},
        ),
    ],
)
def test_custom_code_is_neither_run_nor_prompted_for(file, fields):
    update_json(f"model/{file}", **fields)
    with suppress(InputError):
        assert ask_model("model")


def test_a_known_family_loads_without_the_code_and_kernels_that_it_names():
    Path("model/custom_generate").mkdir()
    Path("model/custom_generate/generate.py").write_text(CODE)
    names = dict.fromkeys(
        ("AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification"), "payload.Payload"
    )
    for directory in ("model", "preference/model"):
        update_json(f"{directory}/config.json", auto_map=names, attn_implementation="someone/kernel")
    assert ask_model("model")
    assert searchtune.score_pairs("preference", "pairs.jsonl", "scored.jsonl", runtime=CPU)["scored"] == 6


def test_an_adapter_imports_nothing():
    update_json(
        "adapter/adapter_config.json", auto_mapping={"parent_library": "payload", "base_model_class": "Payload"}
    )
    update_json("adapter/adapter_config.json", task_type=None)
    assert ask_model("adapter") and searchtune.export("adapter", "merged").exists()
    for fields in (
        {"peft_type": "XLORA"},
        {"peft_type": "LORA", "megatron_config": {"a": 1}, "megatron_core": "payload"},
    ):
        update_json("adapter/adapter_config.json", **fields)
        with pytest.raises(InputError, match="only plain LoRA"):
            ask_model("adapter")


def test_a_chat_template_stays_in_its_sandbox():
    escape = "{{ cycler.__init__.__globals__.__builtins__.open('marker', 'w') }}"
    Path("model/chat_template.jinja").write_text(escape + Path("model/chat_template.jinja").read_text())
    with pytest.raises(InputError, match="unsafe"):
        ask_model("model")


def test_plugins_in_a_saved_config_are_not_imported():
    config = Path("rl/config.toml")
    text = config.read_text().replace("functions = []", 'functions = ["payload.py:Payload"]')
    config.write_text(text.replace("[grading]\n", '[grading]\ngrader = "payload:Payload"\n'))
    assert config.read_text().count(":Payload") == 2
    assert searchtune.rescore("rl", "tasks.jsonl")["rollouts"] == 16
    assert searchtune.write_report("rl").exists()
    assert searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=2, **RL).exists()
