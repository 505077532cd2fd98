/* Makes one product of those that share their input, such as Q, K and V. */
#include "passes/passes.h"
#include "passes/quantized_weights.h"

/* A product by a constant matrix, and the maps after it that a merged product can take along. All in the old program.
 */
typedef struct Branch {
    const Prim *product, *scale, *bias, *end;
    DType type; /* of the sums, or of the 16 bits that they are rounded to next */
    const Prim *casts[3];
    int cast_count;
} Branch;

static bool is_layer_on(const Prim *prim, const Prim *input)
{
    return prim && multiplies_by_weights(prim) && prim->in[0] == input;
}

static const Prim *take_constant_step(Rewriter *r, Branch *branch, ScalarOp op)
{
    const Prim *step = column_step_after(r, branch->end, op);
    if (!step)
        return NULL;
    branch->end = step;
    return step->in[1];
}

/* False if more maps follow, which a merge would push out of the product's kernel. That costs little for a few columns,
 * such as a detector's box and its score. */
static bool follow_branch(Rewriter *r, const Prim *product, Branch *branch)
{
    enum { FEW_COLUMNS = 8 };
    *branch = (Branch){product, .end = product, .type = product->type};
    branch->scale = take_constant_step(r, branch, SCALAR_MUL);
    branch->bias = take_constant_step(r, branch, SCALAR_ADD);
    const Prim *next = sole_reader(r, branch->end);
    if (next && branch->type == KILN_F32 && is_loose_cast(next)) {
        branch->type = next->type;
        branch->end = next;
        next = sole_reader(r, next);
    }
    if (from_last(&product->shape, 0) <= FEW_COLUMNS && from_last(&product->in[0]->shape, 0) >= 8L * FEW_COLUMNS)
        return true;
    while (next && next->kind == PRIM_MAP) {
        /* A widening is left to its readers, such as a norm of each head, so that branches without one end alike. */
        if (is_exact_cast(next) && !is_read_by_maps_alone(r, next))
            return true;
        if (!scalar_changes_type(next->attr.op) || branch->cast_count == COUNT_OF(branch->casts))
            return false;
        branch->end = branch->casts[branch->cast_count++] = next;
        next = sole_reader(r, next);
    }
    return !is_read_by_maps_alone(r, branch->end);
}

static bool end_alike(const Branch *a, const Branch *b)
{
    if (a->type != b->type || a->cast_count != b->cast_count)
        return false;
    for (int i = 0; i < a->cast_count; i++)
        if (a->casts[i]->attr.op != b->casts[i]->attr.op || a->casts[i]->type != b->casts[i]->type)
            return false;
    return true;
}

static Prim *columns_or(Rewriter *r, const Prim *constant, double neutral, int64_t width)
{
    return constant ? column_constant(r->p, rewritten(r, constant)) : prim_fill(r->p, KILN_F32, &SHAPE(width), neutral);
}

Prim *merge_products(Rewriter *r, Prim *prim)
{
    enum { MOST_MERGED = 8, LONGEST_BRANCH = 6 };
    Program *p = r->p;
    const Prim *product = r->original;
    for (int i = 0; i < LONGEST_BRANCH; i++)
        if (product->kind == PRIM_MAP)
            product = product->in[0];
    Branch own, other;
    if (product->kind != PRIM_MATMUL || !is_layer_on(product, product->in[0]) || !follow_branch(r, product, &own) ||
        own.end != r->original)
        return prim;
    const Prims readers = original_readers(r, product->in[0]);
    Prim *weights[MOST_MERGED], *scales[MOST_MERGED], *biases[MOST_MERGED];
    bool has_scale = false, has_bias = false;
    int count = 0;
    int64_t start = -1, width = 0;
    for (int i = readers.count - 1; i >= 0; i--) {
        if (count == MOST_MERGED)
            break;
        if (!is_layer_on(readers.items[i], product->in[0]) || !follow_branch(r, readers.items[i], &other) ||
            !end_alike(&own, &other))
            continue;
        if (r->packs_weights && !are_encoded_alike(p, rewritten(r, product->in[1]), rewritten(r, other.product->in[1])))
            continue;
        /* Joined as rows, which is how both back ends and most exporters keep weights. */
        weights[count] = prim_move_axis(p, rewritten(r, other.product->in[1]), 1, 0);
        scales[count] = columns_or(r, other.scale, 1, weights[count]->shape.dims[0]);
        biases[count] = columns_or(r, other.bias, 0, weights[count]->shape.dims[0]);
        has_scale |= other.scale != NULL;
        has_bias |= other.bias != NULL;
        start = other.product == product ? width : start;
        width += weights[count++]->shape.dims[0];
    }
    if (count < 2 || start < 0)
        return prim;
    Prim *all_weights = prim_move_axis(p, prim_concat(p, weights, count, 0), 0, 1);
    const DType sum_type = has_scale || has_bias ? KILN_F32 : own.type;
    Prim *merged = scale_and_shift(p, prim_matmul(p, rewritten(r, product->in[0]), all_weights, sum_type),
                                   has_scale ? prim_concat(p, scales, count, 0) : NULL,
                                   has_bias ? prim_concat(p, biases, count, 0) : NULL);
    merged = prim_cast(p, merged, own.type);
    for (int i = 0; i < own.cast_count; i++)
        merged = prim_rebuild(p, own.casts[i], &merged);
    const int last = (int)prim->shape.rank - 1;
    return prim_slice(p, merged, last, start, prim->shape.dims[last], 1);
}
