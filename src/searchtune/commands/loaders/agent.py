"""Loads an inference-only agent from a local model or a remote endpoint."""

from collections.abc import Mapping, Sequence

from searchtune.agent.loop import Agent
from searchtune.agent.streaming import Responder
from searchtune.agent.tools.toolbox import Toolbox
from searchtune.inference.endpoint_policy import EndpointPolicy
from searchtune.inference.policy import TokenPolicy, open_policy
from searchtune.models.client import Services, match_endpoint_model
from searchtune.models.client.pricing import CostFunction, find_cost_function
from searchtune.models.directory import ModelDirectory
from searchtune.search.base import Search
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import Price
from searchtune.utils.files import PathLike, compute_fingerprint


class AgentLoader:
    def __init__(
        self,
        model: PathLike,
        overrides: AgentSettings,
        runtime: RuntimeSettings,
        services: Services,
        defaults: Sequence[AgentSettings] = (),
    ) -> None:
        """Validate `model` (ENDPOINT:NAME, a hub id or a directory) without sending requests or loading weights.

        `defaults` fill the settings that neither `overrides` nor the model has."""
        self._model = str(model)
        self._runtime = runtime
        self._account = services.account
        self.client = services.client(self._model) if match_endpoint_model(self._model) else None
        self.model_directory = None if self.client else ModelDirectory.find(model, runtime.needs_weights)
        self.settings = overrides.apply_defaults(
            self.model_directory.load_agent_settings() if self.model_directory else AgentSettings(), *defaults
        )
        self._toolbox = Toolbox(self.settings)
        self.model_fingerprint = self._compute_fingerprint()
        """Identifies the model and its tools in cache keys and saved results."""

    def get_pricing(self, prices: Mapping[str, Price]) -> CostFunction | None:
        """A local model has a price only if `prices` lists it."""
        url, name, _ = self._get_endpoint_identity()
        configured_price = prices.get(self._model)
        return find_cost_function(name, url, configured_price) if configured_price or self.client else None

    def load_agent(self, search: Search, temperature: float, force_answer: bool = False) -> Agent:
        """Loading replaces the weights on shared vLLM servers, so load and use agents one at a time."""
        responder = self.load_responder(search, temperature)
        return Agent(responder.policy, responder.tools, self.settings, force_answer)

    def load_responder(self, search: Search, temperature: float) -> Responder:
        policy: TokenPolicy | EndpointPolicy
        if self.client:
            policy = EndpointPolicy(self.client, temperature, self.settings.max_tokens)
        else:
            assert self.model_directory
            policy = open_policy(self.model_directory, self.settings, self._runtime, temperature, self._account)
        return Responder(policy, self._toolbox.build_tools(search), self.settings)

    def _compute_fingerprint(self) -> str:
        if self.model_directory:
            digest = self.model_directory.compute_fingerprint()
        else:
            _, _, reasoning_effort = self._get_endpoint_identity()
            digest = compute_fingerprint([self._model, reasoning_effort])
        return compute_fingerprint([digest, self._toolbox.version]) if self._toolbox.version else digest

    def _get_endpoint_identity(self) -> list[str]:
        """Return the URL, model name and reasoning effort, which are empty for a local model."""
        return list(self.client.model.identity) if self.client else ["", "", ""]
