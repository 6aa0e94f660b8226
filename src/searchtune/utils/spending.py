"""Cost accounting for paid services. Jobs that share a ledger directory share its spending cap."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from searchtune.types import Row
from searchtune.utils.cache import Database
from searchtune.utils.errors import InputError, RunError

FORMAT_VERSION = 1
SPENDING_FILE = "spending.sqlite"
_NANODOLLARS_PER_DOLLAR = 10**9  # amounts are integers, so that releasing a reservation cancels it exactly
_COLUMNS = ("requests", "input_tokens", "output_tokens", "paid", "held", "unsettled", "unpriced")
_TABLE_SCHEMA = f"spending (service TEXT PRIMARY KEY, {', '.join(f'{name} INTEGER' for name in _COLUMNS)})"
_INCREMENT_SQL = (
    f"INSERT INTO spending VALUES (?{', ?' * len(_COLUMNS)}) "
    f"ON CONFLICT (service) DO UPDATE SET {', '.join(f'{name} = {name} + excluded.{name}' for name in _COLUMNS)}"
)


@dataclass(eq=False)
class RequestCharge:
    """One request's actual cost, set by the caller. If `dollars` stays None, the reserved maximum is counted."""

    dollars: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class _Reservation:
    service: str
    nanodollars: int
    unpriced_count: int


_reservations_by_directory: dict[Path, WeakKeyDictionary[RequestCharge, _Reservation]] = {}
"""This process's in-flight requests. Shared, because a judge and Tinker open the same ledger separately."""


class SpendingLedger:
    def __init__(self, directory: Path, cap: float | None = None, remedy: str = "raise `grading.spending_cap`") -> None:
        """`cap` is in dollars. `remedy` tells the user how to increase it."""
        self.cap = cap
        self._remedy = remedy
        self._database = Database(
            directory / SPENDING_FILE, _TABLE_SCHEMA, FORMAT_VERSION, "delete the file to count spending from zero"
        )
        self._reservations = _reservations_by_directory.setdefault(directory.resolve(), WeakKeyDictionary())

    def check_cap_enforceable(self, service: str, has_price: bool) -> None:
        if self.cap is None:
            return
        if not has_price:
            raise InputError(
                f"`grading.spending_cap` cannot be enforced, because the price of {service} is unknown; "
                "set `grading.prices`"
            )
        if unpriced_services := [row["service"] for row in self.get_totals() if row["at_most"] is None]:
            raise InputError(
                f"`grading.spending_cap` cannot be enforced, because {unpriced_services[0]} was used before at an "
                f"unknown price; delete {self._database.path} to count from now"
            )

    @asynccontextmanager
    async def track_request(self, service: str, max_cost: float | None) -> AsyncIterator[RequestCharge]:
        charge = await self.reserve_cost(service, max_cost)
        try:
            yield charge
        finally:
            self.settle_charge(charge)

    async def reserve_cost(self, service: str, max_cost: float | None) -> RequestCharge:
        """Reserve `max_cost` dollars before a request, so that neither concurrency nor a crash can exceed the cap."""
        if max_cost is None:
            self.check_cap_enforceable(service, has_price=False)
        reservation = _Reservation(service, round((max_cost or 0) * _NANODOLLARS_PER_DOLLAR), int(max_cost is None))
        while True:
            had_reservations = bool(self._reservations)  # another thread may settle one during `_try_reserve`
            if self._try_reserve(reservation):
                charge = RequestCharge()
                self._reservations[charge] = reservation
                return charge
            if not (had_reservations or self._reservations):
                raise RunError(
                    f"the next request to {service} could exceed the spending cap of ${self.cap:g}; "
                    f"{self._remedy}, and run the same command to resume"
                )
            await asyncio.sleep(0.02)  # in-flight requests will release most of their reservations

    def settle_charge(self, charge: RequestCharge) -> None:
        reservation = self._reservations[charge]
        increments = {"input_tokens": charge.input_tokens, "output_tokens": charge.output_tokens}
        if charge.dollars is not None:
            increments |= {
                "paid": round(charge.dollars * _NANODOLLARS_PER_DOLLAR),
                "held": -reservation.nanodollars,
                "unsettled": -1,
                "unpriced": -reservation.unpriced_count,
            }
        try:
            with self._database.begin_transaction() as connection:
                _increment_columns(connection, reservation.service, increments)
        finally:
            del self._reservations[charge]

    def get_totals(self) -> list[Row]:
        """One row per service. `cost` is None unless every request is settled; `at_most` is its upper bound."""
        if not self._database.path.exists():
            return []
        with self._database.begin_transaction() as connection:
            rows = connection.execute("SELECT * FROM spending ORDER BY service").fetchall()
        return [
            {
                "service": service,
                "requests": requests,
                "input_tokens": input_tokens,
                "output_tokens": output_tokens,
                "cost": None if unsettled else paid / _NANODOLLARS_PER_DOLLAR,
                "at_most": None if unpriced else (paid + reserved) / _NANODOLLARS_PER_DOLLAR,
            }
            for service, requests, input_tokens, output_tokens, paid, reserved, unsettled, unpriced in rows
        ]

    def _try_reserve(self, reservation: _Reservation) -> bool:
        amount = reservation.nanodollars
        with self._database.begin_transaction() as connection:
            committed = connection.execute("SELECT TOTAL(paid + held) FROM spending").fetchone()[0]
            if self.cap is not None and amount and committed + amount > round(self.cap * _NANODOLLARS_PER_DOLLAR):
                return False
            increments = {"requests": 1, "held": amount, "unsettled": 1, "unpriced": reservation.unpriced_count}
            _increment_columns(connection, reservation.service, increments)
        return True


def _increment_columns(connection: sqlite3.Connection, service: str, increments: dict[str, int]) -> None:
    connection.execute(_INCREMENT_SQL, [service, *(increments.get(column, 0) for column in _COLUMNS)])
