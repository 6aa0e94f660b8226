"""Computing rewards and advantages from outcomes, as an RL step does."""

from searchtune import Group
from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.reward import score_group


def score_with_advantages(outcomes, settings, rng):
    return compute_advantages(Group([], score_group(outcomes, settings, rng)), settings).scores
