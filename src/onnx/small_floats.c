#include "onnx/small_floats.h"

#include <math.h>

#include "graph/rewrite.h"

bool is_small_float(int onnx_type)
{
    return onnx_type == FLOAT4E2M1 || onnx_type == FLOAT8E8M0;
}

Status small_floats_read(TensorStore *store, const OnnxTensor *stored, Tensor *tensor, Error *err)
{
    const bool is_fp4 = stored->element_type == FLOAT4E2M1;
    OnnxTensor as_integers = *stored;
    as_integers.element_type = is_fp4 ? KILN_U4 : KILN_U8;
    Tensor bits;
    TRY(tensor_read(store, &as_integers, &bits, err));
    *tensor = tensor_create(store->arena, is_fp4 ? KILN_E4M3 : KILN_BF16, &bits.shape);
    tensor->holds_fp4 = is_fp4;
    for (int64_t i = 0, count = shape_count(&bits.shape); i < count; i++) {
        const uint8_t code = ((const uint8_t *)bits.data)[i];
        if (is_fp4)
            ((uint8_t *)tensor->data)[i] = fp4_to_e4m3(code);
        else
            tensor_set(tensor, i, code == UINT8_MAX ? NAN : ldexp(1, code - 127));
    }
    return KILN_OK;
}

Bytes fp4_raw(Arena *arena, const Tensor *tensor)
{
    const size_t count = tensor_bytes(tensor);
    uint8_t *pairs = arena_alloc(arena, (count + 1) / 2, 1);
    for (size_t i = 0; i < count; i++)
        pairs[i / 2] |= e4m3_to_fp4(((const uint8_t *)tensor->data)[i]) << i % 2 * 4;
    return (Bytes){pairs, (count + 1) / 2};
}

Status check_small_floats(const Model *model, const Values *values, Error *err)
{
    if (!values->count)
        return KILN_OK;
    const UseIndex index = model_find_uses(model->arena, model);
    for (int i = 0; i < values->count; i++) {
        const Uses uses = value_uses(&index, values->items[i]);
        for (int j = 0; j < uses.count; j++)
            if (!node_is_any(uses.items[j].node, " Cast DequantizeLinear "))
                return fail(
                    err, KILN_UNSUPPORTED,
                    "initializer \"%s\" is float4e2m1 or float8e8m0, which only DequantizeLinear and Cast may read",
                    values->items[i]->name);
    }
    return KILN_OK;
}
