"""Hands out the pages of a model's KV cache."""

import heapq
import threading

from quiree.runtime.checks import check_positive
from quiree.runtime.errors import ArgumentError, OutOfPagesError
from quiree.runtime.integers import ceil_div


def _check_table(table: object) -> None:
    if not isinstance(table, list):
        raise ArgumentError(f"table is a {type(table).__name__}; expected a list, which is changed in place")


class PageAllocator:
    """A sequence's page table is a list that starts empty. Threads may share an allocator."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = check_positive("count", count), check_positive("page_size", page_size)
        # The lowest go first, so that the others are never touched, and on the CPU take no memory.
        self._free = list(range(count))
        self._taken: set[int] = set()
        # Collecting an abandoned stream releases its pages, on any thread and at any moment.
        self._lock = threading.RLock()

    @property
    def free(self) -> int:
        return len(self._free)

    def needed(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def grow(self, table: list[int], tokens: int) -> None:
        """Appends pages until `table` holds `tokens` tokens. If too few are free, it takes none."""
        _check_table(table)
        missing = self.needed(check_positive("tokens", tokens)) - len(table)
        with self._lock:
            if missing > self.free:
                raise OutOfPagesError(
                    f"out of pages: {tokens} tokens need {missing} more of {self.page_size} tokens each, and "
                    f"{self.free} of the {self.count} are free; release some, or compile with more pages"
                )
            pages = [heapq.heappop(self._free) for _ in range(missing)]
            table += pages
            self._taken.update(pages)

    def release(self, table: list[int]) -> None:
        """Frees the pages of `table`, and empties it."""
        _check_table(table)
        with self._lock:
            if len(self._taken.intersection(table)) < len(table):
                page = next(p for at, p in enumerate(table) if p not in self._taken or p in table[:at])
                raise ArgumentError(f"table has page {page!r}, which is not allocated or is released twice")
            self._taken.difference_update(table)
            for page in table:
                heapq.heappush(self._free, page)
            table.clear()
