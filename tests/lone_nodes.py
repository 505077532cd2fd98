"""Models of one node, with each operand as an input or a weight."""

import onnx
from onnx import helper, numpy_helper

from kit import gaussian


class Weight:
    """An operand that is stored in the model."""

    def __init__(self, array):
        self.array = array


class Unranked:
    """An operand whose rank the model does not state."""

    def __init__(self, array):
        self.array = array


def lone_node(operator, operands, outputs=1, opset=12, domain="com.microsoft", **attributes):
    """A model and its inputs. `outputs` is a count, or the indices of those that are wanted."""
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    graph, inputs, names = helper.make_graph([], "lone", [], []), {}, []
    for index, operand in enumerate(operands):
        names.append("" if operand is None else f"x{index}")
        if isinstance(operand, Weight):
            graph.initializer.append(numpy_helper.from_array(operand.array, names[-1]))
        elif operand is not None:
            array = inputs[names[-1]] = operand.array if isinstance(operand, Unranked) else operand
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(names[-1], element_type, array.shape))
        if isinstance(operand, Unranked):
            graph.node.append(helper.make_node("Max", [names[-1]] * 2, [f"hidden{index}"]))
            names[-1] = f"hidden{index}"
    results = [f"y{index}" if index in wanted else "" for index in range(max(wanted) + 1)]
    graph.node.append(helper.make_node(operator, names, results, "lone", domain=domain, **attributes))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
    opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid(domain, 1)] * bool(domain)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), inputs


def weights(*shape, seed=0):
    return Weight(gaussian(*shape, scale=0.2, seed=seed))
