"""Recording Tinker's token charges in the spending ledger.

Tinker bills prefill, sampled and training tokens. Its SDK has no price list, and reports costs only afterwards in
hourly buckets, so the prices come from the `prices` setting."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager

from searchtune.models.client.pricing import BillingAccount, compute_cost
from searchtune.settings.services import Price, SpendingSettings
from searchtune.types import Usage
from searchtune.utils.concurrency import run_coroutine
from searchtune.utils.errors import InputError

_PREFIX = "tinker:"


def get_tinker_price(base_model: str, settings: SpendingSettings, training: bool) -> Price | None:
    """Raises `InputError` if `spending_cap` is set and a price that the job needs is not."""
    service = _PREFIX + base_model
    price = settings.prices.get(service)
    if settings.spending_cap is not None and (price is None or (training and price.training is None)):
        fields = "`input`, `output` and `training`" if training else "`input` and `output`"
        raise InputError(
            f"`grading.spending_cap` cannot be enforced, because Tinker's API has no price list; "
            f'set {fields} in `grading.prices."{service}"`, in dollars per million tokens'
        )
    return price


class TinkerMeter:
    def __init__(self, base_model: str, account: BillingAccount, training: bool) -> None:
        self._service = _PREFIX + base_model
        self._ledger = account.ledger
        self._price = get_tinker_price(base_model, account.settings, training)
        self._training_price = self._price.training if self._price else None
        self._ledger.check_cap_enforceable(self._service, has_price=self._price is not None)

    @asynccontextmanager
    async def charge_sampling(self, max_usage: Usage) -> AsyncIterator[Callable[[Usage], None]]:
        """Yield a function that records the actual usage. If it is not called, the request costs `max_usage`."""
        async with self._ledger.track_request(self._service, self._get_sampling_cost(max_usage)) as bill:

            def record_usage(usage: Usage) -> None:
                bill.input_tokens, bill.output_tokens = usage.input_tokens, usage.output_tokens
                bill.dollars = self._get_sampling_cost(usage)

            yield record_usage

    def charge_scoring(self, usage: Usage) -> AbstractContextManager[None]:
        return self._charge_fixed_cost(usage, self._get_sampling_cost(usage))

    def charge_training(self, token_count: int) -> AbstractContextManager[None]:
        """For a forward pass, with or without a backward pass."""
        cost = None if self._training_price is None else token_count * self._training_price / 1e6
        return self._charge_fixed_cost(Usage(token_count, 0), cost)

    @contextmanager
    def _charge_fixed_cost(self, usage: Usage, cost: float | None) -> Iterator[None]:
        bill = run_coroutine(self._ledger.reserve_cost(self._service, cost))
        try:
            yield
            bill.input_tokens, bill.output_tokens, bill.dollars = usage.input_tokens, usage.output_tokens, cost
        finally:
            self._ledger.settle_charge(bill)

    def _get_sampling_cost(self, usage: Usage) -> float | None:
        return compute_cost(self._price, usage) if self._price else None
