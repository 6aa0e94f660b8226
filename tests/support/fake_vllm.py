"""A loopback server that runs a model in transformers, with the API and the pitfalls of vLLM 0.36."""

import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from urllib.parse import parse_qsl

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, DynamicCache

from tests.support.models import compute_reference_logprobs, load_reference_model

REQUEST_DEFAULTS = {"seed": 0, "temperature": 0.7, "top_k": 2, "max_tokens": 16}
"""Defaults for omitted request fields, as if from the model's generation_config.json."""

_MODEL_LOCK = threading.Lock()  # transformers patches its own classes while it loads a model


class RequestError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def _format_events(choice):
    """Format `choice` as server-sent events, with one token per chunk."""
    samples = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
    chunks = [
        {"token_ids": [token], "logprobs": {"token_logprobs": [logprob]}, "finish_reason": None}
        for token, logprob in samples
    ]
    chunks[-1]["finish_reason"] = choice["finish_reason"]
    return "".join(f"data: {json.dumps({'choices': [chunk]})}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def _has_vision_tower(model_directory):
    return hasattr(AutoConfig.from_pretrained(model_directory), "vision_config")


class FakeVllm:
    def __init__(
        self,
        model_directory,
        dev=True,
        lora=True,
        processed=False,
        ignores_weights=False,
        key=None,
        version="0.36.0",
        sleep_mode=True,
        language_model_only=True,
        gpu_memory_utilization=None,
    ):
        self.language_model_only = language_model_only
        self._config = {
            "model_config": {"enable_sleep_mode": sleep_mode},
            "cache_config": {"gpu_memory_utilization": gpu_memory_utilization, "kv_cache_memory_bytes": None},
        }
        self.model_directory, self.dev, self.lora, self.processed = Path(model_directory), dev, lora, processed
        self.ignores_weights, self.key, self.version = ignores_weights, key, version
        self.requests, self.queued_responses = [], []
        self.restart()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
                with _MODEL_LOCK:
                    status, reply = server._handle_request(self.path, body, self.headers.get("authorization"))
                if status == 200 and body and body.get("stream"):
                    reply = _format_events(reply["choices"][0])
                if status:
                    self.send_response(status)
                    self.send_header("content-type", "text/plain" if isinstance(reply, str) else "application/json")
                    self.end_headers()
                    self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._http = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        self.base_model = load_reference_model(self.model_directory)
        self.adapters = {}
        self.weight_version = "default"
        self.is_sleeping = self.is_paused = False
        self._prefix_cache = {}  # simulates the prefix cache: the model that first served each (name, path)

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def _handle_request(self, url, body, authorization):
        path, _, query_string = url.partition("?")
        query = dict(parse_qsl(query_string))
        self.requests.append((path, body))
        if self.key and path.startswith("/v1") and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if path == "/v1/completions" and self.queued_responses:
            return self.queued_responses.pop(0)
        routes = {
            "/version": lambda _: {"version": self.version},
            "/v1/models": self._list_models,
            "/v1/completions": self._create_completion,
            "/detokenize": lambda body: {
                "prompt": AutoTokenizer.from_pretrained(self.model_directory).decode(body["tokens"])
            },
        }
        if self.lora:
            routes |= {"/v1/load_lora_adapter": self._load_adapter, "/v1/unload_lora_adapter": self._unload_adapter}
        if self.dev:
            routes |= {
                "/weight_info": lambda _: {"weight_version": self.weight_version},
                "/update_weight_version": self._set_weight_version,
                "/collective_rpc": self._reload_weights,
                "/pause": lambda _: self._pause_generation(query),
                "/resume": self._resume_generation,
                "/server_info": lambda _: {
                    "vllm_config": self._config if query.get("config_format") == "json" else str(self._config)
                },
                "/is_sleeping": lambda _: {"is_sleeping": self.is_sleeping or self.is_paused},
                "/sleep": lambda _: self._set_sleeping(True),
                "/wake_up": lambda _: self._set_sleeping(False),
            }
        if path not in routes:
            return 404, {"detail": "Not Found"}
        try:
            return 200, routes[path](body) or ""
        except RequestError as error:
            return error.status, {"error": {"message": str(error), "type": "Error", "code": error.status}}

    def _list_models(self, _):
        cards = [{"id": name, "root": path, "parent": "served"} for name, (path, _) in self.adapters.items()]
        return {
            "data": [{"id": "served", "root": str(self.model_directory), "parent": None, "max_model_len": 2048}, *cards]
        }

    def _load_adapter(self, body):
        if body is None:
            raise RequestError(405, "Method Not Allowed")
        if body["lora_name"] in self.adapters and not body.get("load_inplace"):
            raise RequestError(400, "bad request")
        self._check_awake()
        model = self.base_model if self.ignores_weights else load_reference_model(Path(body["lora_path"]))
        self.adapters[body["lora_name"]] = body["lora_path"], model
        return "Success: LoRA adapter added successfully."

    def _unload_adapter(self, body):
        if not self.adapters.pop(body["lora_name"], None):
            raise RequestError(404, "cannot be found")
        return "Success: LoRA adapter removed successfully."

    def _reload_weights(self, body):
        self._check_awake()
        assert body["method"] == "reload_weights"
        if not (self.is_paused and not self._prefix_cache):  # as when the extensible KV cache fills the GPU
            raise RequestError(500, "too little free device memory; pause generation with the cache cleared")
        loaded_vision_tower = not self.language_model_only and _has_vision_tower(self.model_directory)
        if loaded_vision_tower and not _has_vision_tower(body["kwargs"]["weights_path"]):
            raise RequestError(500, "direct reload: the update did not load parameters that cold start loaded")
        if not self.ignores_weights:
            self.base_model = load_reference_model(Path(body["kwargs"]["weights_path"]))
        return {"results": [None]}

    def _pause_generation(self, query):
        self.is_paused = True
        if query.get("clear_cache", "true") == "true":
            self._prefix_cache.clear()
        return {"status": "paused"}

    def _resume_generation(self, _):
        self.is_paused = False
        return {"status": "resumed"}

    def _set_weight_version(self, body):
        self.weight_version = body["new_version"]

    def _set_sleeping(self, is_sleeping):
        self.is_sleeping, self.is_paused = is_sleeping, False

    def _check_awake(self):
        if self.is_sleeping:
            raise RequestError(400, "asleep")

    @torch.no_grad()
    def _create_completion(self, body):
        self._check_awake()
        if self.is_paused:
            raise RequestError(503, "paused")
        body = REQUEST_DEFAULTS | body
        if body["model"] != "served" and body["model"] not in self.adapters:
            raise RequestError(404, "The model does not exist.")
        if not -(2**63) <= body["seed"] < 2**63 or len(body["prompt"]) >= 2048:
            raise RequestError(400, "bad request")
        path, model = self.adapters.get(body["model"], (None, self.base_model))
        model = self._prefix_cache.setdefault((body["model"], path), model)
        routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
        selected_experts = {router: [] for router in routers}
        hooks = [
            router.register_forward_hook(lambda module, _, output: selected_experts[module].append(output[2]))
            for router in routers
        ]
        generator = torch.Generator().manual_seed(body["seed"])
        cache = DynamicCache(config=model.config)
        ids, logprobs = [], []
        stop_ids = body.get("stop_token_ids", [])
        while len(ids) < body["max_tokens"] and not (ids and ids[-1] in stop_ids):
            raw_logits = model(
                input_ids=torch.tensor([ids[-1:] or body["prompt"]]), cache=cache, use_cache=True
            ).logits[0, -1]
            logits = raw_logits / (body["temperature"] or 1e-6)
            if body["top_k"]:
                logits = logits.masked_fill(logits < logits.topk(body["top_k"]).values[-1], -torch.inf)
            ids.append(int(torch.multinomial(logits.softmax(-1), 1, generator=generator)))
            logprobs.append(float((logits if self.processed else raw_logits).log_softmax(-1)[ids[-1]]))
        for hook in hooks:
            hook.remove()

        choice = {"index": 0, "text": "", "finish_reason": "stop" if ids[-1] in stop_ids else "length"}
        choice["token_ids"] = ids if body.get("return_token_ids") else None
        choice["logprobs"] = {"token_logprobs": logprobs} if "logprobs" in body else None
        if "prompt_logprobs" in body:
            first, *rest = body["prompt"]
            scored = zip(rest, compute_reference_logprobs(model, [first], rest), strict=True)
            choice["prompt_logprobs"] = [None, *({token: {"logprob": logprob}} for token, logprob in scored)]
        if body.get("return_weight_versions"):
            choice["weight_versions"] = [{"version": self.weight_version, "start": 0, "end": len(ids)}]
        if routers:
            routes = torch.stack([torch.cat(expert_ids) for expert_ids in selected_experts.values()], dim=1)
            file = BytesIO()
            np.save(file, routes[body.get("routed_experts_prompt_start", 0) :].numpy().astype(np.uint8))
            choice["routed_experts"] = b64encode(file.getvalue()).decode()
        return {"choices": [choice]}
