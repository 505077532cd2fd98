"""What a compiled module keeps of the reports of its builds."""

import json

from kiln.errors import Report


def without_files(report: Report) -> Report:
    """It outlasts the folder that had the job's engine and samples, so it names neither."""

    def forget_file(entry: Report) -> Report:
        return entry | {"file": None} if {"file", "batch"} <= entry.keys() else entry

    return Report(json.loads(json.dumps(report), object_hook=forget_file)) | {"output": None}
