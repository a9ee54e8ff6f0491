"""The `fedsim` command: argument parsing and printing. Heavy imports wait inside the commands."""

import errno
import sys
from typing import Annotated

import typer

import fedsim
from fedsim.cli import (
    audit,
    compare,
    data,
    deploy,
    evaluate,
    export,
    init,
    predict,
    privacy,
    report,
    run,
)
from fedsim.errors import InputError, RunError, cannot_write
from fedsim.terminal import console, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(init.init)
app.command()(data.data)
app.command()(run.run)
app.command()(compare.compare)
app.command()(privacy.privacy)
app.command()(audit.audit)
app.command()(report.report)
app.command()(predict.predict)
app.command()(evaluate.evaluate)
app.command()(export.export)
app.add_typer(deploy.app, name="deploy")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedsim {fedsim.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Federated learning with differential privacy, from one experiment file. Start with init."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 for success, 2 for bad input, 1 for a failed run and 130 after Ctrl-C."""
    try:
        app(arguments, prog_name="fedsim")
    except (InputError, RunError) as error:
        lines = [f"Error: {error}", *getattr(error, "__notes__", ())]
        console.print(printable("\n".join(lines)), style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = f"Error: {cannot_write(error, 'the output')}"
        console.print(printable(message), style="red")
        sys.exit(1)
