"""`redkey run`: use a checkpoint, without torch."""

import json
from typing import Annotated, Any

import typer


def command(
    checkpoint: Annotated[
        str,
        typer.Argument(metavar="CHECKPOINT", help="A folder, or a name on the Hugging Face hub."),
    ],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The prompt, sentence or question.")],
    second: Annotated[
        str | None,
        typer.Argument(metavar="SECOND", help="The next sentence, or the passage to answer from."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="fill, next-sentence, classify, tag, answer, continue, text-to-text or embed. "
            "By default, what the checkpoint's head is for.",
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=8192,
            help="The most tokens to write. By default the checkpoint's limit, or else 32.",
        ),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Sample, with the logits divided by this.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Sample from so many of the likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Sample from the likeliest tokens that hold this share."),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(
            metavar="P",
            help="Sample from the tokens with this share of the likeliest one's chance.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="The seed for sampling.")] = 0,
    plain: Annotated[
        bool, typer.Option("--plain", help="Write without the checkpoint's generation settings.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--as-json", help="Print JSON records.")] = False,
) -> None:
    """Run a checkpoint on a text with the NumPy reference."""
    from redkey import inference

    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling = {key: value for key, value in settings.items() if value is not None}
    answer = inference.run(
        checkpoint, text, second, task, count=tokens, sampling=sampling, seed=seed, plain=plain
    )
    if as_json:
        print(json.dumps(answer))
    else:
        print("\n".join("\t".join(map(_shown, row.values())) for row in answer) or _shown(None))


def _shown(value: Any) -> str:
    from redkey_reports.wording import printable

    if isinstance(value, list):
        return " ".join(map(_shown, value))
    if isinstance(value, float):
        return f"{value:.6f}"
    return "(none)" if value is None else printable(str(value), keep="\n")
