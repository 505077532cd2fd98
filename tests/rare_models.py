"""Models in forms that ONNX's node tests lack, and that a fuzzer would not find by itself."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from kit import floats, gaussian, ints, make_model

OLD_OPERATORS = [
    (6, "y = Add<broadcast=1>(x, pair)"),
    (7, "y = BatchNormalization<spatial=1>(x, pair, pair, pair, pair)"),
    (7, 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,2.0]>(x)'),
    (
        8,
        """y, z = Scan<num_scan_inputs=1, directions=[1], body=step (float[2,2] s, float[2,2] e) => (t, o) {
        t = Add(s, e)  o = Neg(t) }>("", state, x)""",
    ),
    (9, "y = Upsample(x, scales)"),
    (9, "y = Slice<starts=[1], ends=[2], axes=[2]>(x)"),
    (9, "y, i = TopK<k=1>(x)"),
    (10, "y = Clip<min=-1.0, max=1.0>(x)"),
    (10, "y = Pad<pads=[0,0,1,1,0,0,1,1], value=2.0>(x)"),
    (10, "y = Resize(x, scales)"),
    (10, "i = Constant<value=int64[1,1,1,2] {1,0}>()  u = Cast<to=1>(i)  y = Scatter<axis=3>(x, i, u)"),
    (10, "y = Dropout<ratio=0.5>(x)"),
    (11, "y = Softmax<axis=1>(x)"),
    (11, "s = ReduceSum<axes=[1]>(x)  t = Squeeze<axes=[1]>(s)  y = Unsqueeze<axes=[0]>(t)"),
    (11, "y = MeanVarianceNormalization(x)"),
    (11, "y, z = Split<axis=1, split=[1,1]>(x)"),
    (11, "i = Constant<value=int64[1] {0}>()  r = Flatten<axis=0>(scales)  y = RoiAlign(x, r, i)"),
    (13, "m, z = Split<axis=1>(x)  y = ReduceMax<axes=[2]>(m)"),
    (17, "y = DFT<axis=2>(x)"),
    (17, 'y = GridSample<mode="bicubic">(x, x)'),
    (18, "y = GroupNormalization<num_groups=2>(x, pair, pair)"),
]
# $ stands for a scale and its zero point.
QUANTIZED_OPERATORS = [
    "QGemm<transB=1, alpha=0.5>(m, $, w, scales, zeros, bias, $)",
    "QLinearAdd(q, $, q, $, $)",
    "QLinearAveragePool<kernel_shape=[2,2], channels_last=0>(q, $, $)",
    "QLinearConcat<axis=1>($, q, $, q, $)",
    "QLinearConv(q, $, kernel, scales, zeros, $, bias)",
    "QLinearGlobalAveragePool(q, $, $)",
    "QLinearLeakyRelu<alpha=0.1>(q, $, $)",
    "QLinearMul(q, $, q, $, $)",
    "QLinearSigmoid(q, $, $)",
    "QLinearSoftmax<axis=1, opset=13>(q, $, $)",
    "QLinearWhere(mask, q, $, q, $, $)",
]


def model_of(nodes, weights, opset=17, domain=None):
    used = {name: value for name, value in weights.items() if name in nodes}
    model = make_model(f"(float[1,2,2,2] x) => (y) {{ {nodes} }}", used, opset)
    model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])
    return model


def old_operators():
    weights = {"pair": floats(1, 2), "scales": floats(1, 1, 2, 2), "state": gaussian(1, 2, 2)}
    return [model_of(nodes, weights, opset) for opset, nodes in OLD_OPERATORS]


def vendor_operators():
    weights = {
        "scale": np.float32(0.1),
        "zero": np.uint8(3),
        "scales": floats(0.1, 0.2),
        "zeros": np.uint8([1, 2]),
        "w": np.uint8([[1, 2], [3, 4]]),
        "kernel": np.ones((2, 2, 1, 1), np.uint8),
        "bias": np.int32([7, 6]),
        "mask": np.array([True, False]),
    }
    for operator in QUANTIZED_OPERATORS:
        nodes = f"""q = com.microsoft.QuantizeLinear(x, $)  m = Flatten<axis=3>(q)
                    r = com.microsoft.{operator}  y = com.microsoft.DequantizeLinear(r, $)"""
        yield model_of(nodes.replace("$", "scale, zero"), weights, 13, "com.microsoft")
    for bits in (2, 4, 8):
        packed = {"codes": np.full((2, 1, 2 * bits), 27, np.uint8), "offsets": floats(1, 2)}
        for others in ("", ', zeros, "", offsets'):
            nodes = f"y = com.microsoft.MatMulNBits<K=2, N=2, bits={bits}, block_size=16>(x, codes, scales{others})"
            yield model_of(nodes, weights | packed, 17, "com.microsoft")
    nodes = """q = trt.TRT_FP8QuantizeLinear(x, scale)  a = trt.TRT_FP8DequantizeLinear(q, scale)
               b = trt.TRT_FP8DequantizeLinear(w, scale)  y = MatMul(a, b)"""
    yield model_of(nodes, weights, 17, "trt")


def functions():
    model = model_of("h = local.Outer<slope=0.5>(x)  y = local.Outer(h)", {}, domain="local")
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    for text in (
        "Outer <slope> (a) => (b) { c = local.Inner<gain: float = @slope>(a)  b = Add(a, c) }",
        "Inner <gain: float = 0.1> (a) => (b) { b = LeakyRelu<alpha: float = @gain>(a) }",
    ):
        model.functions.append(onnx.parser.parse_function(header + text))
    helper.set_metadata_props(model.graph.node[0], {"namespace": "block"})
    yield model


def stored_tensors():
    for indices in (ints(1, 2), ints(0, 1, 1, 0).reshape(2, 2)):
        parts = numpy_helper.from_array(floats(3, 4), "w"), numpy_helper.from_array(indices)
        sparse = helper.make_sparse_tensor(*parts, [2, 2])
        model = model_of("c = Constant()  h = MatMul(x, w)  y = Add(h, c)", {})
        model.graph.sparse_initializer.append(sparse)
        model.graph.node[0].attribute.append(helper.make_attribute("sparse_value", sparse))
        yield model
    for kind in ("DOUBLE", "FLOAT16", "INT8", "UINT32", "UINT64", "BOOL", "INT4", "UINT4"):
        model = model_of("c = Cast<to=1>(w)  y = Add(x, c)", {}, 21)
        model.graph.initializer.append(helper.make_tensor("w", getattr(TensorProto, kind), [2], [1, 0]))
        yield model


def models():
    return [*old_operators(), *vendor_operators(), *functions(), *stored_tensors()]
