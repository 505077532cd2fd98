"""ONNX's node tests again, at every older version of their operator that ONNX Runtime will run."""

import numpy as np
import onnx

import conformance
import kiln
from kit import DEVICE, referee

SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]


def finite(array):
    return np.asarray(np.nan_to_num(array, nan=np.nan))


def older_forms(case):
    """Each with the referee's outputs. A case that the referee gets wrong as it stands settles nothing."""
    (inputs, expected), operator = case.data[0], case.model.graph.node[0].op_type
    versions = {max(schema.since_version, 7) for schema in SCHEMAS if schema.name == operator}
    is_trusted = False
    for opset in sorted(versions, reverse=True):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        model.opset_import[0].version, model.ir_version = opset, 10
        try:
            onnx.checker.check_model(model, full_check=True)
            outputs = referee(model, inputs)
        except Exception:  # the node has no such form
            continue
        is_trusted = is_trusted or not any(conformance.difference(case, outputs[k], v) for k, v in expected.items())
        if is_trusted:
            yield opset, model, outputs


def test_every_old_version_agrees_with_onnx_runtime():
    faults, count = [], 0
    for case in conformance.collect():
        if len(case.model.graph.node) != 1 or case.may_be_refused or case.model.graph.node[0].domain:
            continue
        for opset, model, expected in older_forms(case):
            count += 1
            try:
                actual = kiln.load(model.SerializeToString(), device=DEVICE, is_quiet=True)(case.data[0][0])
                # ONNX Runtime masks a score with the lowest float, where ONNX has minus infinity.
                details = [conformance.difference(case, *map(finite, (actual[k], v))) for k, v in expected.items()]
            except kiln.KilnError as error:
                details = [str(error)]
            faults += [f"{case.name} at opset {opset}: {detail}" for detail in details if detail]
    assert not faults, "\n".join(faults)
    assert count > 1500
