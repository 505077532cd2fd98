"""Running the kiln command as a user would, showing each line. KILN names another build of it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

KILN = os.environ.get("KILN", str(Path(__file__).parent.parent / "build" / "kiln"))


def kiln(*arguments: object, statuses: tuple[int, ...] = (0,)) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ kiln {shlex.join(words)}", flush=True)
    status = subprocess.run([KILN, *words], check=False).returncode
    if status not in statuses:
        sys.exit(f"kiln exited with {status}")
