"""The same as `detector evaluate`."""

import sys

from detector.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
