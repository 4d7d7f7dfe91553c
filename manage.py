#!/usr/bin/env python
"""backfillwatch's own commands, and Django's."""

import sys

from dashboard.cli import main
from dashboard.cli.entry import COMMANDS

if __name__ == "__main__":
    arguments = sys.argv[1:]
    is_ours = bool(arguments) and arguments[0] in COMMANDS and arguments != ["check"]
    sys.exit(main(arguments if is_ours else ["manage", *arguments]))
