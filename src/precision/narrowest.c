#include "precision/narrowest.h"

#include "graph/rewrite.h"
#include "ops/traits.h"

typedef struct Arithmetic {
    DType floats;
    bool has_codes, has_four_bits;
    int products, quantizers; /* the second are of activations */
} Arithmetic;

static int coarseness(DType type)
{
    if (type == KILN_I4)
        return 4;
    if (dtype_size(type) == 1)
        return 3;
    return type == KILN_BF16 ? 2 : type == KILN_F16;
}

DType narrower_type(DType a, DType b)
{
    return coarseness(b) > coarseness(a) ? b : a;
}

static Status note_arithmetic(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Arithmetic *found = state;
    const bool is_on_codes = node_has(node, OP_ON_CODES);
    const bool quantizes_activation = node_has(node, OP_QUANTIZES | OP_FINDS_SCALE) && !node_constant(node, 0);
    found->has_codes |= node_has(node, OP_ON_CODES | OP_DEQUANTIZES);
    if (node_has(node, OP_DEQUANTIZES))
        found->has_four_bits |= dtype_has_four_bits(node_input(node, 0)->type);
    found->products += node_has(node, OP_ON_CODES | OP_PRODUCT);
    found->quantizers += is_on_codes || quantizes_activation;
    const Value *result = node_output(node, 0);
    if (result && dtype_is_float(result->type) && !node_has(node, OP_QUANTIZES))
        found->floats = narrower_type(found->floats, result->type);
    return KILN_OK;
}

/* TF32 has the mantissa of FP16. */
static DType type_of_route(const Route *route)
{
    return route_is(route, KNOB_TF32, "on") ? KILN_F16 : KILN_F32;
}

static Arithmetic find_arithmetic(const Model *model, const Route *route)
{
    Arithmetic found = {type_of_route(route)};
    graph_visit(model->graph, note_arithmetic, &found, &(Error){0});
    return found;
}

DType narrowest_type(const Model *model, const Route *route)
{
    const Arithmetic found = find_arithmetic(model, route);
    return found.has_codes ? KILN_I8 : found.floats;
}

bool has_four_bit_codes(const Model *model)
{
    return find_arithmetic(model, &(Route){0}).has_four_bits;
}

/* A stored weight is the same on both sides, whatever its type. A quantized activation is not: the least change before
 * it flips some of its codes, and those flip more in the next. Widening can mend that before one or two of them. */
DType narrowest_lowered_type(const Model *model, const Route *route, DType precision)
{
    const Arithmetic found = find_arithmetic(model, route);
    if (precision == KILN_I4)
        return KILN_I4;
    if (precision != KILN_F16 && precision != KILN_BF16 && found.quantizers)
        return KILN_I8;
    if (found.quantizers > 2 || (found.quantizers && 2 * found.quantizers >= found.products))
        return KILN_I8;
    return precision ? narrower_type(type_of_route(route), precision) : found.floats;
}
