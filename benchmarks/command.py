"""Running the kiln command from a script."""

import json
import subprocess
from typing import Any

from examples.shell import KILN


def kiln(*arguments: object) -> Any:
    """Returns the command's report."""
    command = [KILN, *map(str, arguments), "--json", "--quiet"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
