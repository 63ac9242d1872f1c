"""The subcommands of `virtualflow`, one in each module. To add a command, add a module here.

The module's name is the command's name, and its docstring is the command's help. It defines a `click.Command` called
`command`, whose function returns the exit code and raises `UserError` for a problem that the user can mend.

A module is imported only when its command is chosen. `export` also runs in the trainer's image, which has none of the
packages in requirements/cli.txt and requirements/operator.txt, so it imports those only where needed.
"""
