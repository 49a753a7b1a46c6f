"""Work ahead of a consumer, in order and within a bound."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(
    make: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int = 2,
    workers: int = 1,
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Generator[Result, None, None]:
    """`map(make, items)` on other threads. `Executor.map` would take all the items at once.

    The consumer is inside `waiting()` whenever it has caught up with them.
    """
    pending: deque[Future[Result]] = deque()

    def oldest() -> Result:
        with nullcontext() if pending[0].done() else waiting():
            return pending.popleft().result()

    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) > ahead:
                yield oldest()
        while pending:
            yield oldest()
