"""A fake of the Tinker SDK's clients. It uses the SDK's types, runs a real model, and computes the losses as
Tinker documents them: sums over tokens."""

import json
from concurrent.futures import Future
from copy import deepcopy
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import tinker
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save

from tests.support.models import load_reference_model


def make_completed_future(value):
    future = Future()
    future.set_result(value)
    return future


def compute_next_logprobs(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)


def serialize_adapter(tensors, rank, alpha=32):
    config = json.dumps({"r": rank, "lora_alpha": alpha, "target_modules": "all-linear"}).encode()
    return {"adapter_config.json": config, "adapter_model.safetensors": save(tensors)}


class FakeStorage(HTTPServer):
    """Serves `files` by URL path. Each response lacks its last `truncated_bytes`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _StorageHandler)
        self.files, self.truncated_bytes = {}, 0

    def __enter__(self):
        Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()

    def sign_url(self, data):
        path = f"/{len(self.files)}?signature=secret"
        self.files[path] = data
        return f"http://127.0.0.1:{self.server_port}{path}"


class _StorageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) - self.server.truncated_bytes])

    def log_message(self, *arguments):
        pass


class FakeTinker:
    def __init__(self, model_directory, storage=None):
        self.model_directory, self.storage = model_directory, storage
        self.checkpoints = {}
        self.training_clients = []

    def get_server_capabilities(self):
        return make_completed_future(
            SimpleNamespace(supported_models=[SimpleNamespace(model_name=str(self.model_directory))])
        )

    def create_lora_training_client(self, base_model, rank, seed, train_unembed):
        assert (base_model, train_unembed) == (str(self.model_directory), False)
        torch.manual_seed(seed)
        model = get_peft_model(
            load_reference_model(self.model_directory), LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear")
        )
        return make_completed_future(FakeTrainingClient(self, model))

    def create_training_client_from_state(self, path):
        return make_completed_future(FakeTrainingClient(self, deepcopy(self.checkpoints[path][0])))

    def create_training_client_from_state_with_optimizer(self, path):
        return make_completed_future(FakeTrainingClient(self, *deepcopy(self.checkpoints[path])))

    def create_sampling_client(self, model_path=None, base_model=None):
        return make_completed_future(
            FakeSamplingClient(
                self.checkpoints[model_path] if model_path else load_reference_model(self.model_directory)
            )
        )

    def get_external_weights_urls(self, path):
        assert tinker.ParsedCheckpointTinkerPath.from_tinker_path(path).checkpoint_type == "external"
        urls = {name: self.storage.sign_url(data) for name, data in self.checkpoints[path].items()}
        return make_completed_future(tinker.types.ExternalWeightsUrlsResponse(urls=urls, expires=datetime.now(UTC)))

    def delete_checkpoint_from_tinker_path(self, path):
        return make_completed_future(self.checkpoints.pop(path))


class FakeTrainingClient:
    def __init__(self, service, model, adam=None):
        self.service, self.model = service, model
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.adam = adam or torch.optim.AdamW(self.weights, weight_decay=0)
        service.training_clients.append(self)

    @torch.no_grad()
    def forward(self, data, loss_fn):
        return self.forward_backward(data, loss_fn)

    def forward_backward(self, data, loss_fn, loss_fn_config=None):
        outputs = []
        for datum in data:
            ids = datum.model_input.to_ints()
            inputs = {name: values.to_torch() for name, values in datum.loss_fn_inputs.items()}
            assert {len(values) for values in inputs.values()} == {len(ids)}
            logprobs = compute_next_logprobs(self.model, ids).gather(1, inputs.pop("target_tokens")[:, None])[:, 0]
            if loss_fn == "cross_entropy":
                loss = -(logprobs * inputs.pop("weights")).sum()
            elif loss_fn == "cispo":
                bounds = loss_fn_config["clip_low_threshold"], loss_fn_config["clip_high_threshold"]
                ratio = (logprobs - inputs.pop("logprobs")).exp().clamp(*bounds).detach()
                loss = -(ratio * logprobs * inputs.pop("advantages")).sum()
            else:
                assert loss_fn == "importance_sampling"
                loss = -((logprobs - inputs.pop("logprobs")).exp() * inputs.pop("advantages")).sum()
            assert not inputs
            if loss.requires_grad:
                loss.backward()
            outputs.append({"logprobs": tinker.TensorData.from_torch(logprobs.detach())})
        return make_completed_future(SimpleNamespace(loss_fn_outputs=outputs))

    def optim_step(self, adam):
        self.gradient = torch.cat([weight.grad.flatten() for weight in self.weights])
        torch.nn.utils.clip_grad_norm_(self.weights, adam.grad_clip_norm)
        self.adam.param_groups[0] |= {"lr": adam.learning_rate, "betas": (adam.beta1, adam.beta2), "eps": adam.eps}
        self.adam.step()
        self.adam.zero_grad()
        return make_completed_future(tinker.types.OptimStepResponse())

    def save_state(self, name):
        return self._save_checkpoint(f"tinker://run/weights/{name}", (self.model, self.adam))

    def save_weights_for_sampler(self, name):
        return self._save_checkpoint(f"tinker://run/sampler_weights/{name}", self.model)

    def save_weights_external(self, name, ttl_seconds=None):
        assert ttl_seconds >= 3600
        files = serialize_adapter(get_peft_model_state_dict(self.model), self.model.active_peft_config.r)
        return self._save_checkpoint(f"tinker://run/external_weights/{name}", files | {"../escaped": b"x"})

    def save_weights_and_get_sampling_client(self):
        return make_completed_future(FakeSamplingClient(deepcopy(self.model)))

    def _save_checkpoint(self, path, value):
        assert path not in self.service.checkpoints
        self.service.checkpoints[path] = deepcopy(value)
        return make_completed_future(SimpleNamespace(path=path))


class FakeSamplingClient:
    def __init__(self, model):
        self.model = model

    async def sample(self, prompt, count, parameters):
        rng, ids, logprobs = torch.Generator().manual_seed(parameters.seed), [], []
        while len(ids) < parameters.max_tokens and not (ids and ids[-1] in parameters.stop):
            with torch.no_grad():
                row = compute_next_logprobs(self.model, prompt.to_ints() + ids)[-1]
            ids.append(int(torch.multinomial((row / (parameters.temperature or 1e-6)).softmax(-1), 1, generator=rng)))
            logprobs.append(float(row[ids[-1]]))
        return SimpleNamespace(
            sequences=[SimpleNamespace(tokens=ids, logprobs=logprobs)] * count, prompt_cache_hit_tokens=0
        )

    @torch.no_grad()
    def compute_logprobs(self, prompt):
        ids = prompt.to_ints()
        return make_completed_future(
            [None, *compute_next_logprobs(self.model, ids)[range(len(ids) - 1), ids[1:]].tolist()]
        )
