/* Makes one layer of two that have only a bias between them, where that is less work. */
#include "passes/passes.h"

/* The weights are multiplied whenever an engine is opened. */
enum { MOST_MULTIPLICATIONS = 1 << 29 };

static Prim *largest_magnitude(Program *p, Prim *matrix)
{
    Prim *largest = prim_reduce(p, SCALAR_MAX, prim_unary(p, SCALAR_ABS, matrix), 3);
    return prim_reshape(p, prim_with_number(p, SCALAR_MAX, largest, 1e-15), &SHAPE(1));
}

static bool pays(const Prim *first, const Prim *second)
{
    const int64_t in = first->in[1]->shape.dims[0], between = first->in[1]->shape.dims[1],
                  out = second->in[1]->shape.dims[1], rows = shape_count(&second->shape) / out;
    return in * out < between * (in + out) && in * between <= MOST_MULTIPLICATIONS / out && rows >= 2 * in;
}

Prim *chain_products(Rewriter *r, Prim *prim)
{
    if (!is_float_layer(prim) || r->rounds_every_step)
        return prim;
    Program *p = r->p;
    const int64_t between = prim->in[1]->shape.dims[0];
    Prim *first = prim->in[0], *bias = NULL;
    for (; use_count(r, first) == 1 && !is_float_layer(first); first = first->in[0]) {
        if (is_map(first, SCALAR_ADD) && !bias && column_constant(p, first->in[1]))
            bias = column_constant(p, first->in[1]);
        else if (!is_loose_cast(first) && !(is_reshape(first) && keeps_last_axis(first, between)))
            return prim;
    }
    if (use_count(r, first) > 1 || first->in[0]->type != prim->in[0]->type || !pays(first, prim))
        return prim;

    /* Small weights have a product that FP16 would lose, so their sizes go to the sums. The most that a new weight
     * could then be is near the top of FP16's range, which leaves room below for weights far under the largest. */
    Prim *a = prim_cast(p, first->in[1], KILN_F32), *b = prim_cast(p, prim->in[1], KILN_F32);
    Prim *scale = prim_binary(p, SCALAR_MUL, largest_magnitude(p, a), largest_magnitude(p, b));
    scale = prim_with_number(p, SCALAR_MUL, scale, (double)between / 0x1p15);
    Prim *weights = prim_cast(p, prim_binary(p, SCALAR_DIV, prim_matmul(p, a, b, KILN_F32), scale), prim->in[1]->type);
    if (bias)
        bias = prim_matmul(p, prim_reshape(p, bias, &SHAPE(1, between)), b, KILN_F32);
    Shape rows = prim->in[0]->shape;
    rows.dims[rows.rank - 1] = a->shape.dims[0];
    Prim *sums = prim_matmul(p, prim_reshape(p, first->in[0], &rows), weights, KILN_F32);
    return prim_cast(p, scale_and_shift(p, sums, scale, bias), prim->type);
}
