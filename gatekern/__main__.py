"""python -m gatekern {info,selfcheck}"""

import argparse
import sys

from ._diagnostics import report, selfcheck


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gatekern")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, and each backend's state")
    commands.add_parser("selfcheck", help="check every backend that runs here against float64")
    if parser.parse_args().command == "selfcheck":
        return 0 if selfcheck.run() else 1
    print(report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
