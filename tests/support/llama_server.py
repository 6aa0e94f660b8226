"""Fixtures that run llama.cpp's llama-server with SmolLM2-135M-Instruct."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import gguf
import httpx2
import pytest
from safetensors.torch import load_file

from searchtune.models.directory import ModelDirectory

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on PATH")
KEY = "sk-dummy-llama-0123456789"


def write_gguf(model_directory, path):
    config, tokenizer, tokenizer_config = (
        json.loads((model_directory / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(model_directory / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, transformers the two halves
            tensor = tensor.reshape(-1, 2, half_head, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        converted = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), converted.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = tmp_path_factory.mktemp("llama") / "model.gguf"
    write_gguf(ModelDirectory.find("HuggingFaceTB/SmolLM2-135M-Instruct").path, model)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --ctx-size 1024 --parallel 1 --threads 1 --api-key {KEY}".split()
    with model.with_name("log").open("w") as log:
        server = subprocess.Popen(["llama-server", "--model", model, *flags], stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        is_ready = False
        while not is_ready:
            assert server.poll() is None and time.monotonic() < deadline, model.with_name("log").read_text()
            time.sleep(0.1)
            with suppress(httpx2.TransportError):
                is_ready = httpx2.get(f"http://127.0.0.1:{port}/health").is_success
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()
        model.unlink()


@pytest.fixture
def settings(url, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)
    endpoints = {"llama": {"url": url, "key_variable": "LLAMA_KEY"}}
    return {"endpoints": endpoints, "prices": {"llama:smol": {"input": 1, "output": 2}}, "spending_cap": 1}
