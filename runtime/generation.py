"""Generates for many sequences at once. Each joins the batch when there is room, and leaves when it ends."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Literal

import numpy as np

from quiree.runtime.checks import check_positive
from quiree.runtime.errors import Error, OutOfContextError, OutOfPagesError
from quiree.runtime.manifest import ModelInfo
from quiree.runtime.pages import PageAllocator
from quiree.runtime.sampling import Sampling
from quiree.runtime.steps import Chunk, Stepper, check_context

Finish = Literal["end", "length", "error"]


class Request:
    """One prompt, and how far its answer has come."""

    def __init__(self, prompt: Sequence[int], max_tokens: int, seed: int | None) -> None:
        self.prompt, self.max_tokens = prompt, check_positive("max_tokens", max_tokens)
        self.tokens: list[int] = []
        self.pages: list[int] = []
        self.finish: Finish | None = None
        self.error: Error | None = None
        # Its own, so that its draws do not depend on the rest of the batch.
        self.random = np.random.default_rng(seed)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def chunk(self) -> Chunk:
        """What is not in the cache yet."""
        new = self.tokens[-1:] or self.prompt
        return Chunk(new, self.length - len(new), self.pages)


class Scheduler:
    def __init__(self, stepper: Stepper, pages: PageAllocator, info: ModelInfo) -> None:
        self._stepper, self._pages, self._info = stepper, pages, info

    def run(self, requests: Iterable[Request], sampling: Sampling) -> Generator[int, None, None]:
        """Yields each token after adding it to its request. An end token is neither added nor yielded."""
        waiting, running = deque(requests), list[Request]()
        try:
            while waiting or running:
                while waiting and self._has_room(running, waiting[0]):
                    running.append(waiting.popleft())
                running = [request for request in running if self._reserve(request)]
                results = self._stepper.run([request.chunk() for request in running], sampling.greedy)
                for request, result in zip(running, results, strict=True):
                    token = int(result) if sampling.greedy else sampling.choose(result, request.random)
                    if token in self._info.end_tokens:
                        self._finish(request, "end")
                        continue
                    request.tokens.append(token)
                    if len(request.tokens) == request.max_tokens:
                        self._finish(request, "length")
                    yield token
                running = [request for request in running if request.finish is None]
        finally:
            for request in running:
                self._pages.release(request.pages)

    def _has_room(self, running: list[Request], request: Request) -> bool:
        """A request waits unless all could reach their longest, so it fails only where it would alone."""
        if not running or len(running) == self._info.sequences:
            return not running
        wanted = sum(
            self._pages.needed(min(len(each.prompt) + each.max_tokens - 1, self._info.context))
            - len(each.pages)
            for each in (*running, request)
        )
        return wanted <= self._pages.free

    def _reserve(self, request: Request) -> bool:
        try:
            check_context(request.length, self._info.context)
            self._pages.grow(request.pages, request.length)
        except (OutOfContextError, OutOfPagesError) as error:
            request.error = error
            self._finish(request, "error")
        return request.error is None

    def _finish(self, request: Request, finish: Finish) -> None:
        request.finish = finish
        self._pages.release(request.pages)
