"""Runs the command as `python -m virtualflow_cli`."""

import sys

from virtualflow_cli.main import main

sys.exit(main())
