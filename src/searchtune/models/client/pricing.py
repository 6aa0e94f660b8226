"""Computing the cost of a request, in dollars, from its token usage."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from searchtune.settings.services import Price, SpendingSettings
from searchtune.types import Usage
from searchtune.utils.spending import SpendingLedger

CostFunction = Callable[[Usage], float]


@dataclass(frozen=True)
class BillingAccount:
    """The user's prices and `spending_cap`, and the ledger that enforces the cap."""

    settings: SpendingSettings
    ledger: SpendingLedger

    @classmethod
    def from_settings(cls, settings: SpendingSettings, default_directory: Path) -> Self:
        return cls(settings, SpendingLedger(settings.get_ledger_directory(default_directory), settings.spending_cap))


def find_cost_function(model: str, url: str, configured_price: Price | None) -> CostFunction | None:
    """Use `configured_price`, else the list price at `url`, else (behind a gateway) the model vendor's list price."""
    if configured_price:
        return partial(compute_cost, configured_price)
    for provider_url in (url, None):
        with suppress(LookupError):
            cost_function = partial(_compute_list_cost, model, provider_url)
            # A model that is listed without prices would otherwise count as free.
            return cost_function if cost_function(Usage(1000, 1000)) else None
    return None


def compute_cost(price: Price, usage: Usage) -> float:
    cached_price = price.input if price.cached_input is None else price.cached_input
    input_cost = (usage.input_tokens - usage.cached_tokens) * price.input + usage.cached_tokens * cached_price
    return (input_cost + usage.output_tokens * price.output) / 1e6


def _compute_list_cost(model: str, url: str | None, usage: Usage) -> float:
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
    )
    return float(genai_prices.calc_price(tokens, model, provider_api_url=url).total_price)
