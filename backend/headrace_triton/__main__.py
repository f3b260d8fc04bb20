"""Runs the `headrace` command for `python -m headrace_triton`."""

import sys

from headrace_triton.cli import main

sys.exit(main())
