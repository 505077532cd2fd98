#include "ops/indices.h"

#include <inttypes.h>

uint32_t index_site(const Node *node)
{
    for (int i = 0; i < node->outputs.count; i++)
        if (node->outputs.items[i])
            return node->outputs.items[i]->id + 1;
    return UINT32_MAX;
}

static void check_constant(Arena *arena, const Prim *indices, int64_t extent)
{
    Arena *scratch = arena_create(arena);
    const int64_t *items = constant_evaluate(scratch, indices).data;
    for (int64_t i = 0, count = shape_count(&indices->shape); i < count; i++)
        if (items[i] < 0 || items[i] >= extent)
            raise_error(KILN_BAD_MODEL, "the index %" PRId64 " is outside a range of %" PRId64, items[i], extent);
    arena_destroy(scratch);
}

Prim *op_checked_range(Op *op, Prim *indices, int64_t extent)
{
    if (dtype_is_float(indices->type))
        raise_error(KILN_BAD_MODEL, "indices must be integers, not %s", dtype_name(indices->type));
    if (!extent && shape_count(&indices->shape))
        raise_error(KILN_BAD_MODEL, "%" PRId64 " indices point into an axis with no elements",
                    shape_count(&indices->shape));
    indices = prim_cast(op->p, indices, KILN_I64);
    if (!indices->is_constant || op_defers_indices(op))
        return prim_check_index(op->p, indices, extent, index_site(op->node));
    check_constant(op->arena, indices, extent);
    return indices;
}

/* An index that is still negative afterwards stays as it was given, so that the message shows that one. */
Prim *op_checked_indices(Op *op, Prim *indices, int64_t extent)
{
    Program *p = op->p;
    Prim *wrapped = from_the_start(p, indices, extent);
    Prim *is_outside = with_integer(p, SCALAR_LESS, wrapped, 0);
    return op_checked_range(op, prim_select(p, is_outside, prim_cast(p, indices, KILN_I64), wrapped), extent);
}
