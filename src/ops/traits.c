#include "ops/traits.h"

#include "ops/ops.h"

static const Operator *row_of(const Node *node)
{
    static const Operator unknown = {0};
    const Operator *op = node ? operator_find(node) : NULL;
    return op ? op : &unknown;
}

bool node_has(const Node *node, unsigned traits)
{
    return row_of(node)->traits & traits;
}

bool input_is_coordinates(const Node *node, int index)
{
    return index > 0 && row_of(node)->coordinates == index;
}

bool input_has_own_type(const Node *node, int index)
{
    const unsigned mask = row_of(node)->own_types;
    return index < (int)sizeof mask * CHAR_BIT && mask >> index & 1;
}

bool input_is_applied_in_fp32(const Node *node, int index)
{
    const int first = row_of(node)->first_parameter;
    return first && index >= first;
}

int first_opset_with(const Node *node, DType type)
{
    const Operator *op = row_of(node);
    if (type == KILN_BF16)
        return op->bf16_since;
    return type == KILN_F16 ? op->fp16_since : 0;
}
