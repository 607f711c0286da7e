"""Runs the `rebec` command as `python -m rebec`."""

import sys

from rebec.cli import main

if __name__ == "__main__":
    sys.exit(main())
