"""The RL environment: tasks, tools, grading, the reward and the held-out evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from searchtune.agent.loop import Agent, prepend_system_prompt
from searchtune.agent.tools.base import Tool
from searchtune.models.config import ModelConfig
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.reward_functions import RewardPipeline
from searchtune.training.rl.task_sampler import GuardrailPool
from searchtune.types import Row, Task


class AgentEvaluator(Protocol):
    def evaluate_agent(self, agent: Agent) -> Row:
        """Run `agent` on held-out tasks, and return a summary with `accuracy`, `n`, `calls` and `rubrics`."""


@dataclass(frozen=True)
class Environment:
    tasks: Sequence[Task]
    tools: Sequence[Tool]
    grading: GradingPipeline
    reward: RewardPipeline
    evaluator: AgentEvaluator | None = None
    guardrails: Mapping[str, GuardrailPool] = field(default_factory=dict)

    def encode_first_prompt(self, model_config: ModelConfig) -> list[int]:
        system_prompt = model_config.agent.format_system_prompt(model_config.agent.budget)
        messages = prepend_system_prompt(self.tasks[0].messages, system_prompt)
        return model_config.chat.render_prompt(messages, [tool.schema for tool in self.tools])
