"""Print the script that lets a shell complete commands, flags and the names of jobs."""

import click
from click.shell_completion import shell_complete

from virtualflow_cli.completing import VARIABLE


@click.command(help=__doc__)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]), metavar="SHELL", help="bash, zsh or fish")
@click.pass_context
def command(context: click.Context, shell: str) -> int:
    return shell_complete(context.find_root().command, {}, "virtualflow", VARIABLE, f"{shell}_source")
