"""`quiree generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quiree.cli.options import Json
from quiree.cli.output import complain, print_json, printable
from quiree.runtime.errors import ArgumentError
from quiree.runtime.files import read_text
from quiree.runtime.model import DEFAULT_MAX_TOKENS, load_model


def generate(
    bundle: Annotated[Path, typer.Argument(help="The bundle of a whole model.")],
    prompts: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="May be repeated, to make a batch.")
    ] = None,
    prompt_files: Annotated[
        list[Path] | None,
        typer.Option("--prompt-file", metavar="FILE", help="A file that holds one prompt. May be repeated."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens of an answer.")] = DEFAULT_MAX_TOKENS,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Draw from only so many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw from the fewest tokens with this probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    target: Annotated[
        str | None, typer.Option("--target", "-t", metavar="TARGET", help="By default, the best one here.")
    ] = None,
    json: Json = False,
) -> None:
    """Answer prompts with a compiled model."""
    if raw and system is not None:
        raise ArgumentError("--system needs the chat template, so it can't be given with --raw")
    prompts = [*(prompts or ()), *(read_text(path).rstrip("\n") for path in prompt_files or ())]
    if not prompts:
        raise ArgumentError("give a prompt, with --prompt TEXT or --prompt-file FILE")
    model = load_model(bundle, target)
    given: list[Any] = [
        text if system is None else [{"role": "system", "content": system}, {"role": "user", "content": text}]
        for text in prompts
    ]
    options: dict[str, Any] = {"max_tokens": max_tokens, "chat": not raw}
    options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    if len(given) == 1 and not json:
        pieces = model.stream(given[0], **options)
        try:
            for piece in pieces:
                _show(piece)
        finally:
            _show("\n")
        return
    completions = model.generate(given, **options)
    if json:
        rows = [vars(each) | {"error": each.error and str(each.error)} for each in completions]
        print_json({"target": model.target, "completions": rows})
    else:
        _show("\n".join(f"[{number}] {each.text}\n" for number, each in enumerate(completions)))
    for number, each in enumerate(completions):
        if each.error:
            complain(f"error: prompt {number}: {each.error}")
    raise typer.Exit(2 if any(each.error for each in completions) else 0)


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)
