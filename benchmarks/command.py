"""Running the kiln command from a script. KILN names another build of it."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

KILN = os.environ.get("KILN", str(Path(__file__).parent.parent / "build" / "kiln"))


def kiln(*arguments: object) -> Any:
    """Returns the command's report."""
    command = [KILN, *map(str, arguments), "--json", "--quiet"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
