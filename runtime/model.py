"""A whole model, loaded from its bundle."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quiree.runtime.bundle import Bundle
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError, Error, about
from quiree.runtime.files import PathLike
from quiree.runtime.generation import Finish, Request, Scheduler
from quiree.runtime.loading import load_bundle
from quiree.runtime.pages import PageAllocator
from quiree.runtime.sampling import Sampling
from quiree.runtime.steps import Chunk, Stepper, check_context, checked_indices
from quiree.runtime.tokenizer import TOKENIZER, Messages, Tokenizer

DEFAULT_MAX_TOKENS = 256

Prompt = str | Messages | Sequence[int] | HostArray


@dataclass(frozen=True)
class Completion:
    """`tokens` has neither the prompt nor an end token. `text` is None if the model has no tokenizer."""

    text: str | None
    tokens: list[int]
    prompt_tokens: int
    finish: Finish
    error: Error | None


def load_model(path: PathLike, target: str | None = None) -> "Model":
    """Loads a model's bundle on `target`, or with none, on the best of its targets that can run here."""
    return Model(Bundle(path), target)


class Model:
    """A decoder and its KV cache. Threads may share one, and their steps take turns."""

    def __init__(self, bundle: Bundle, target: str | None) -> None:
        info = bundle.manifest.model
        if info is None:
            raise ArgumentError(f"{bundle.folder} holds kernels, not a whole model; load it with quiree.load")
        module = load_bundle(bundle, target)
        self.target, self.vocabulary, self.context = module.target, info.vocabulary, info.context
        self.sequences, self.end_tokens = info.sequences, info.end_tokens
        self.pages = PageAllocator(info.pages, info.page_size)
        self._bundle, self._chat, self._stepper = bundle, info.chat, Stepper(module, info)
        self._scheduler = Scheduler(self._stepper, self.pages, info)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if TOKENIZER not in self._bundle.manifest.files:
            raise ArgumentError(
                f"{self._bundle.folder} takes only token ids, as its checkpoint had no {TOKENIZER}"
            )
        return Tokenizer(self._bundle.read(TOKENIZER), self._chat)

    def step(self, chunks: Iterable[Chunk], *, greedy: bool = False) -> HostArray:
        """Adds each chunk's tokens to the cache, and returns a row for each of their `outputs`, in order.

        The rows are f32 logits, or with `greedy`, the likeliest token's id.
        A batch of more tokens or sequences than the program takes is run in several calls.
        """
        return self._stepper.step(chunks, greedy)

    def logits(self, tokens: Sequence[int] | HostArray) -> HostArray:
        """f32 [tokens, vocabulary]: row t scores the token that follows token t."""
        checked, pages = checked_indices("tokens", tokens, self.vocabulary, "token ids"), list[int]()
        check_context(len(checked), self.context)
        self.pages.grow(pages, len(checked))
        try:
            return self.step([Chunk(checked, 0, pages, outputs=len(checked))])
        finally:
            self.pages.release(pages)

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
    ) -> Generator[str, None, None]:
        """Yields the answer's text as it comes. If pages or context run out, it then raises.

        prompt: messages, token ids, or text. With `chat` and a chat template, text is a user's message.
        """
        sampling, tokenizer = Sampling(temperature, top_k, top_p, seed), self.tokenizer
        tokens, continued = self._encode(prompt, chat)
        request = Request(tokens, max_tokens, seed)

        def pieces() -> Generator[str, None, None]:
            with contextlib.closing(self._scheduler.run([request], sampling)) as generated:
                yield from tokenizer.pieces(generated, continued)
            if request.error:
                raise request.error

        return pieces()

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
    ) -> list[Completion]:
        """Answers the prompts together, each as `stream` would alone.

        One that runs out of pages or context keeps its text so far and has an `error`. The others go on.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts is a {type(prompts).__name__}; expected a list, as in [prompt]")
        sampling, encoded = Sampling(temperature, top_k, top_p, seed), []
        for number, prompt in enumerate(prompts):
            with about(f"prompt {number}"):
                encoded.append(self._encode(prompt, chat))
        requests = [Request(tokens, max_tokens, seed) for tokens, _ in encoded]
        tokenizer = self.tokenizer if TOKENIZER in self._bundle.manifest.files else None
        for _ in self._scheduler.run(requests, sampling):
            pass
        return [
            Completion(
                "".join(tokenizer.pieces(request.tokens, continued)) if tokenizer else None,
                request.tokens,
                len(request.prompt),
                request.finish or "error",
                request.error,
            )
            for request, (_, continued) in zip(requests, encoded, strict=True)
        ]

    def _encode(self, prompt: Any, chat: bool) -> tuple[Sequence[int], Sequence[int]]:
        """The prompt's tokens, and those whose text the answer continues: none, for a turn of a chat."""
        if isinstance(prompt, str) and chat and self._chat:
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])
        if is_chat:
            prompt = self.tokenizer.chat(prompt)
        elif isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        tokens = checked_indices("the prompt", prompt, self.vocabulary, "token ids")
        return tokens, () if is_chat else tokens
