"""The cached chat client for models that are not trained, such as judges, writers and solvers."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from searchtune.models.client.endpoint import DEFAULT_ENDPOINT, Endpoint
from searchtune.models.client.endpoint_model import EndpointModel
from searchtune.models.client.local import LocalModel, load_local_model
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.client.protocol import ChatModel, ChatRequest, Reply, add_schema_instruction
from searchtune.models.directory import ModelDirectory
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import EndpointSettings, ServiceSettings
from searchtune.types import Message, Row
from searchtune.utils.cache import Cache
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import InputError, ServiceError

_ENDPOINT_MODEL = re.compile(r"([\w-]+):(?![\\/])(.*)")  # but not a Windows drive
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_CONTROL_OPENING = re.compile(r"<(?=[|\uff5c]|/?\w+>)|\[(?=/?[A-Z_]{4,}\])")


@dataclass(frozen=True)
class Client:
    name: str
    """The configured name. For a local model, it contains the weights' fingerprint instead of the path."""
    model: ChatModel
    cache: Cache
    reply_tokens: int

    async def reply(self, request: ChatRequest, check: Callable[[Reply], object] = lambda reply: None) -> Reply:
        """Raises `ServiceError` if the request fails or `check` rejects the reply, and `RunError` on a fatal error."""

        async def fetch_reply() -> Row:
            reply = await self.model.complete(request)
            if not (reply.turn.content or reply.turn.calls or reply.turn.cut_off):
                raise ServiceError("the reply is empty")
            check(reply)
            return asdict(reply)

        cache_key = ["chat", self.model.identity, asdict(request.remove_originals())]
        return Reply.from_dict(await self.cache.get_or_compute(cache_key, fetch_reply))

    @property
    def address(self) -> str:
        return self.model.address if isinstance(self.model, EndpointModel) else "this process"

    def check_connection(self) -> None:
        """Raise `RunError` if the endpoint is unreachable or rejects the API key. The request is not billed."""
        if isinstance(self.model, EndpointModel):
            map_concurrently(lambda model: model.check_connection(), [self.model], 1)

    async def ask[Form: BaseModel](
        self, messages: list[Message], form: type[Form], temperature: float = 0, seed: int = 0
    ) -> Form:
        """Return the reply parsed as `form`. An invalid reply raises `ServiceError` and is not cached."""
        schema = form.model_json_schema()
        parse_reply = partial(self._parse_form, form)
        request = ChatRequest(add_schema_instruction(messages, schema), self.reply_tokens, temperature, seed, schema)
        return parse_reply(await self.reply(request, parse_reply))

    def _parse_form[Form: BaseModel](self, form: type[Form], reply: Reply) -> Form:
        """The entire reply must be the JSON object, since an object extracted from prose may quote the graded text."""
        if reply.turn.cut_off:
            raise ServiceError(
                "the reply was cut off; raise `grading.reply_tokens`, which hidden reasoning counts against"
            )
        content = reply.turn.content
        fenced = _CODE_FENCE.fullmatch(content)
        try:
            return form.model_validate_json(fenced[1] if fenced else content, strict=True)
        except ValidationError:
            quoted = self.model.redact_key(content) if isinstance(self.model, EndpointModel) else content
            raise ServiceError(f"the reply is not in the form asked for: {quoted[:120]!r}") from None


class Services:
    """Creates the clients of one job, which share a cache and a spending ledger."""

    def __init__(self, settings: ServiceSettings, directory: Path, runtime: RuntimeSettings | None = None) -> None:
        """`directory` contains the cache and the ledger, unless `settings` names another one."""
        self._settings = settings
        self._runtime = runtime or RuntimeSettings()
        self.account = BillingAccount.from_settings(settings, directory)
        self.cache = Cache(settings.get_ledger_directory(directory))
        self.ledger = self.account.ledger
        self._endpoints: dict[str, Endpoint] = {}

    def client(self, model: str) -> Client:
        """`model` is ENDPOINT:NAME, a hub id or a directory. Validates the settings without a request or a load."""
        chat_model: ChatModel
        if endpoint_match := match_endpoint_model(model):
            if not endpoint_match[2].strip():
                raise InputError(f"{model} needs the model's name after the colon")
            chat_model = EndpointModel(
                self._get_endpoint(endpoint_match[1]), endpoint_match[2], self._settings.prices.get(model), self.ledger
            )
        else:
            model_directory = ModelDirectory.find(model)
            model = f"local model {model_directory.compute_fingerprint()}"
            chat_model = LocalModel(model, partial(load_local_model, model_directory, self._runtime))
        return Client(model, chat_model, self.cache, self._settings.reply_tokens)

    def _get_endpoint(self, name: str) -> Endpoint:
        endpoint_settings = {DEFAULT_ENDPOINT: EndpointSettings()} | self._settings.endpoints
        if name not in endpoint_settings:
            raise InputError(
                f"no endpoint is named `{name}`; add it to `grading.endpoints`, or use: {', '.join(endpoint_settings)}"
            )
        if name not in self._endpoints:
            self._endpoints[name] = Endpoint(name, endpoint_settings[name])
        return self._endpoints[name]


def match_endpoint_model(model: str) -> re.Match[str] | None:
    """Match `model` as ENDPOINT:NAME, with one group for each part. An existing path never matches."""
    return None if Path(model).exists() else _ENDPOINT_MODEL.fullmatch(model)


def about_data(instructions: str, **data: Any) -> list[Message]:
    """Build a prompt in which untrusted `data` can neither escape its JSON string nor form a control token."""
    text = _CONTROL_OPENING.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(data, ensure_ascii=False, indent=1))
    return [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
