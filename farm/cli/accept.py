from typing import Annotated

import typer

from farm.cli.options import JsonOption, UnusedConfigOption, print_json
from farm.cli.output import plain, printable


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As `farm report` names it.")],
    key: Annotated[str | None, typer.Option(help="Only on devices of this key.")] = None,
    as_json: JsonOption = False,
    config: UnusedConfigOption = None,
) -> None:
    """Accept a model's open regressions, so that reports stop marking them."""
    from farm.api.results import accept_regressions
    from farm.report import words

    accepted = accept_regressions(model, key=key)
    if as_json:
        print_json({"accepted": plain(accepted)})
    elif not accepted:
        print(printable(f"{model} has no open regression."))
    else:
        for each in accepted:
            print(printable(f"Accepted: {words.past_regression(each)}"))
