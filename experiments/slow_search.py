"""For `data.rl_search`: wraps the run's search backend with long-tailed delays."""

import asyncio
from collections import Counter
from math import log
from random import Random
from statistics import NormalDist

MEDIAN_SECONDS = 0.5
P99_SECONDS = 20
SIGMA = log(P99_SECONDS / MEDIAN_SECONDS) / NormalDist().inv_cdf(0.99)


class SlowSearch:
    def __init__(self, search):
        self._search = search
        self._query_counts = Counter()
        self.name = f"{search.name}, with log-normal delays (median {MEDIAN_SECONDS} s, 99% under {P99_SECONDS} s)"

    def sample_delay(self, query):
        """Seeded by the corpus, the query and its repeat count, so that every arm sees the same delays."""
        self._query_counts[query] += 1
        rng = Random(repr((self._search.name, query, self._query_counts[query])))
        return rng.lognormvariate(log(MEDIAN_SECONDS), SIGMA)

    async def search(self, query, count):
        await asyncio.sleep(self.sample_delay(query))
        return await self._search.search(query, count)


def add_search_delays(search):
    return SlowSearch(search)
