from pathlib import Path
from typing import Annotated

import typer

from farm.cli import options
from farm.cli.output import plain, print_notices, printable
from farm.cli.precision_view import print_precision
from farm.planning.options import DEFAULTS, ModelOptions


@options.with_model_flags
def command(
    model: options.ModelArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    key: options.KeyOption = None,
    device_class: options.ClassOption = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Build with no device, for android-arm64, android-armv7, android-x86_64, "
            "linux-aarch64, linux-x86_64 or another of docs/shipping.md.",
        ),
    ] = None,
    threads: options.ThreadsOption = None,
    model_options: ModelOptions = DEFAULTS,
    untuned: Annotated[bool, typer.Option("--untuned", help="Use only default configs.")] = False,
    best: Annotated[
        bool, typer.Option("--best", help="Build the way that `farm compare` recommends.")
    ] = False,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Add headers, CMake targets and a C++ example.")
    ] = False,
    aar: Annotated[
        bool, typer.Option("--aar", help="Add DIR/NAME.aar, for all the key's Android devices.")
    ] = False,
    name: Annotated[
        str,
        typer.Option(
            "--name", metavar="NAME", help="Of the bundle's library and symbols, and of the AAR."
        ),
    ] = "model",
    as_json: options.JsonOption = False,
    config: options.ConfigOption = None,
) -> None:
    """Compile the best configs into DIR/model.so."""
    from farm.api.building import build
    from farm.report.words import megabytes

    result = build(
        model,
        output,
        key=key,
        device_class=device_class,
        target=target,
        threads=threads,
        untuned=untuned,
        best=best,
        bundle=bundle,
        aar=aar,
        name=name,
        config=config,
        on_progress=lambda step: print_notices([step]),
        **model_options,
    )
    print_notices(result.notices)
    if as_json:
        options.print_json(plain(result))
        return
    devices = target or f"{result.key} ({result.device_class})"
    print(printable(f"Built {result.model} for {devices}."))
    print(
        f"{result.non_default_tasks} of {result.tasks} tasks use a tuned config other than their "
        f"default ({result.searched_tasks} searched)."
    )
    print_precision(result)
    for each in result.variants:
        subject = f"{each.file}, for {each.target}," if len(result.variants) > 1 else "This library"
        right = f"gave the right answers (checked on: {each.checked_on})"
        print(printable(f"{subject} {right if each.checked_on else 'was never run'}."))
    size = megabytes(result.library_bytes or 0)
    print(f"Wrote {result.library} ({size}) and {result.manifest}.")
    if result.aar:
        print(printable(f"Wrote {result.aar}, for {', '.join(result.aar_classes)}."))
        print(f'In Gradle: implementation(files("libs/{result.aar.name}"))')
    if result.bundle_library:
        print(f"An app links {result.bundle_library}. {result.library.name} is the same file.")
        print(f"The bundle's example is in {output / 'example'}.")
    else:
        print(f"Run it with TVM_NUM_THREADS={result.threads}.")
