"""`python -m tolmodel`."""

import sys

from tolmodel.cli import main

if __name__ == "__main__":
    sys.exit(main())
