"""RPCs under torchrun. Rank 0 runs the entire command, including episodes, logs, caches and spending.
The other ranks only hold model shards and samplers, and execute the calls that rank 0 sends."""

import atexit
import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import cache
from itertools import count
from queue import SimpleQueue
from typing import Any, Self

import torch
from torch import distributed

from searchtune.utils.distributed import get_rank, get_world_size
from searchtune.utils.errors import RunError

COLLECTIVE_TIMEOUT = timedelta(hours=1)  # long enough for rank 0 to load a large model while the others wait
_CONTROL_TIMEOUT = timedelta(days=30)  # rollouts have no time limit, and a dead rank closes its connections

_object_ids = count()
_worker_objects: dict[int, "DistributedObject"] = {}
"""Empty on rank 0, where ordinary references keep the objects alive."""
_released_ids: SimpleQueue[int] = SimpleQueue()
_rpc_lock = threading.Lock()  # the trainer and the sampler send RPCs from different threads
_accepts_rpcs = threading.Event()
"""Set on rank 0 during a command. A failed RPC clears it, since the other ranks may be inside a collective."""


class DistributedObject:
    """An object with one instance per rank. In an RPC, it and its bound methods refer to the executing rank's instance.

    Once rank 0's instance is garbage collected, the next RPC frees the others.
    """

    _object_id: int

    @classmethod
    def create_on_all_ranks(cls, *arguments: Any) -> Self:
        object_id = next(_object_ids)
        instance: Self = run_on_all_ranks(_create_object, cls, object_id, arguments)[0]
        weakref.finalize(instance, _released_ids.put, object_id)
        return instance

    def close(self) -> None:
        """Called on the ranks other than 0, before their instance is freed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_worker_object, (self._object_id,)


def has_worker_ranks() -> bool:
    """Whether this is rank 0, and other ranks serve its RPCs."""
    return _accepts_rpcs.is_set()


def run_on_all_ranks[T](function: Callable[..., T], *arguments: Any, per_rank: Sequence[Any] | None = None) -> list[T]:
    """Call `function` on every rank, and return the results by rank. Rank i gets `per_rank[i]` as its last argument."""
    arguments_by_rank = [(*arguments, value) for value in per_rank] if per_rank else [arguments] * get_world_size()
    with _rpc_lock:
        if not _accepts_rpcs.is_set():
            raise RunError("an RPC between the ranks has failed; run the same command to resume")
        try:
            released_ids = [_released_ids.get() for _ in range(_released_ids.qsize())]
            _scatter_requests([(released_ids, function, values) for values in arguments_by_rank])
            local_result = function(*arguments_by_rank[0])
            return [local_result, *_gather_results(None)[1:]]
        except BaseException:
            _accepts_rpcs.clear()
            raise


def run_on_rank_zero[T](command: Callable[[], T]) -> T:
    """Run `command` on rank 0 while the other ranks serve its RPCs. Every rank calls this and gets the result.

    After an error no request is sent, since the other ranks may be inside a collective; torchrun terminates them.
    """
    _get_control_group()
    result: T
    with ExitStack() as stack:
        if get_rank() == 0:
            _accepts_rpcs.set()
            stack.callback(_accepts_rpcs.clear)
            result = command()
            _scatter_requests([([], None, (result,))] * get_world_size())
        else:
            stack.callback(lambda: _release_objects(list(_worker_objects)))
            result = _serve_requests()
    return result


def _serve_requests() -> Any:
    """Execute the requests of rank 0 until it sends the command's result, and return that."""
    while True:
        released_ids, function, arguments = _scatter_requests(None)
        if function is None:
            return arguments[0]
        _release_objects(released_ids)
        _gather_results(function(*arguments))


def _create_object(object_class: type[DistributedObject], object_id: int, arguments: tuple[Any, ...]) -> Any:
    instance = object_class(*arguments)
    instance._object_id = object_id
    if get_rank() == 0:
        return instance
    _worker_objects[object_id] = instance
    return None


def _get_worker_object(object_id: int) -> DistributedObject:
    return _worker_objects[object_id]


def _release_objects(object_ids: Sequence[int]) -> None:
    if released_ids := _worker_objects.keys() & object_ids:
        for object_id in released_ids:
            _worker_objects.pop(object_id).close()
        gc.collect()
        torch.cuda.empty_cache()


@cache
def _get_control_group() -> Any:
    """RPCs use Gloo on the CPU, so that a waiting rank neither busy-waits on its GPU nor hits NCCL's timeout."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    atexit.register(_destroy_process_groups)
    return distributed.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)


def _destroy_process_groups() -> None:
    """A process group's threads must exit before the interpreter does, or they abort the process."""
    distributed.destroy_process_group()
    _get_control_group.cache_clear()


def _scatter_requests(requests: list[Any] | None) -> Any:
    """Return this rank's request. Rank 0 passes one (released ids, function, arguments) per rank; the others None."""
    output = [None]
    if requests:
        requests = [None, *requests[1:]]  # rank 0 cannot unpickle a `DistributedObject`
    _run_collective(distributed.scatter_object_list, output, requests)
    return output[0]


def _gather_results(result: Any) -> list[Any]:
    results: list[Any] = [None] * get_world_size()
    _run_collective(distributed.gather_object, result, results if get_rank() == 0 else None)
    return results


def _run_collective(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments, group=_get_control_group())
    except RuntimeError:
        peer = "rank 0" if get_rank() else "another rank"
        raise RunError(f"rank {get_rank()} is stopping because it lost the connection to {peer}") from None
