"""The command, which the package holds."""

import os
import sys

from kiln._library import PACKAGE, find_nvrtc


def main() -> None:
    find_nvrtc()
    command = os.environ.get("KILN_WORKER", PACKAGE / "bin" / "kiln")
    os.execv(command, ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
