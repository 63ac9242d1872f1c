"""The entry point of `virtualflow`. It finds a command in `commands/`, runs it, and turns errors into exit codes."""

import ast
import importlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import click
from click.shell_completion import CompletionItem, shell_complete

from virtualflow_api import __version__
from virtualflow_cli import completing
from virtualflow_cli.errors import INTERRUPTED, UserError

COMMANDS = Path(__file__).with_name("commands")


class LazyGroup(click.Group):
    """Imports only the command that is chosen, since some take seconds to import or need packages that are absent."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(path.stem for path in COMMANDS.glob("[a-z]*.py"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (names := self.list_commands(ctx)):
            if ctx.resilient_parsing:  # A shell is completing.
                return None
            raise click.UsageError(f"There is no command {cmd_name!r}. Choose from: {', '.join(names)}.", ctx)
        command: click.Command = importlib.import_module(f"virtualflow_cli.commands.{cmd_name}").command
        if ctx.resilient_parsing:
            completing.complete_paths(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, _help_of(name)) for name in self.list_commands(ctx)])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = (name for name in self.list_commands(ctx) if name.startswith(incomplete))
        flags = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=_help_of(name)) for name in names), *flags]


def _help_of(command: str) -> str:
    """Returns the docstring of a command's module, without importing that."""
    return ast.get_docstring(ast.parse((COMMANDS / f"{command}.py").read_bytes())) or ""


virtualflow = LazyGroup(
    help="Elastic Keras and PyTorch training that ends with the same weights, bit for bit.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
click.version_option(__version__, message="%(version)s")(virtualflow)


def main(words: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit code. The default is this process's own command line."""
    if request := os.environ.get(completing.VARIABLE):
        return shell_complete(virtualflow, {}, "virtualflow", completing.VARIABLE, request)
    try:
        # Click's own `main` would give a closed pipe and Ctrl-C the code 1, which here means that a job has failed.
        with virtualflow.make_context("virtualflow", _split_flags(sys.argv[1:] if words is None else words)) as context:
            return int(virtualflow.invoke(context))
    except click.exceptions.Exit as early:
        return early.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except BrokenPipeError:  # The reader of the output, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError, ModuleNotFoundError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name not in ("tensorflow", "keras", "torch", "safetensors"):
            raise
        print(f"virtualflow: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED


def _split_flags(words: Sequence[str]) -> list[str]:
    """Turns `-n=team` into `-n team`, as kubectl reads it. Click would take the `=` for a part of the value."""
    end = words.index("--") if "--" in words else len(words)
    parts = (word.split("=", 1) if re.match("-[a-z]=", word) else [word] for word in words[:end])
    return [*(word for part in parts for word in part), *words[end:]]
