/* A layer with one output gains nothing from tensor cores. As a reduction it joins what comes before it, such as the
 * softmax of a detector's box, and reads 16 bits even where it must multiply in 32. */
#include "passes/passes.h"

enum { DEEPEST = 256, FEWEST_ROWS = 1024 };

/* A layer beside it reads the same rows anyway, and can take it along. */
static bool has_sibling(const Rewriter *r)
{
    const Prims readers = original_readers(r, r->original->in[0]);
    for (int i = 0; i < readers.count; i++)
        if (readers.items[i] && readers.items[i] != r->original && multiplies_by_weights(readers.items[i]))
            return true;
    return false;
}

Prim *dot_products(Rewriter *r, Prim *prim)
{
    if (!multiplies_by_weights(prim) || from_last(&prim->shape, 0) > 1 || !is_computed_in_fp32(prim->in[0]->type) ||
        prim->in[1]->shape.dims[0] > DEEPEST || (shape_count(&prim->shape) < FEWEST_ROWS && !r->assumes_large) ||
        has_sibling(r))
        return prim;
    Program *p = r->p;
    Prim *weights = prim_reshape(p, prim->in[1], &SHAPE(prim->in[1]->shape.dims[0]));
    Prim *terms = prim_binary(p, SCALAR_MUL, prim_cast(p, prim->in[0], KILN_F32), prim_cast(p, weights, KILN_F32));
    return prim_cast(p, prim_reduce(p, SCALAR_ADD, terms, 1U << (prim->shape.rank - 1)), prim->type);
}
