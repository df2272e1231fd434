"""python -m gatekern info"""

import argparse
import sys

from ._diagnostics import info


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gatekern")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, and each backend's state")
    parser.parse_args()
    print(info.report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
