/* Rolling, padding and cutting an image into windows each take a copy, though all only move whole rows of channels.
 * Together they are one gather by a table of rows, which the kernel that reads them does as it loads. */
#include "passes/passes.h"
#include "passes/row_norms.h"

enum { NARROWEST = 16, MOST_STEPS = 24 };

/* The views and concatenations between a source and its rearranged rows. */
typedef struct Chain {
    Prim *source;
    int64_t width;
    int count, copies;
    bool has_zeros;
    Prim *steps[MOST_STEPS];
    int reads[MOST_STEPS];
} Chain;

static bool moves_rows(const Prim *x, int64_t width)
{
    if (x->kind == PRIM_VIEW)
        return keeps_last_axis(x, width);
    return x->kind == PRIM_CONCAT && x->attr.axis < x->shape.rank - 1 && from_last(&x->shape, 0) == width;
}

static bool trace(Program *p, Chain *chain, Prim *x)
{
    double number;
    chain->has_zeros |= x->is_constant;
    if (x->is_constant)
        return is_number(p, x, &number) && number == 0;
    if (!moves_rows(x, chain->width)) {
        chain->source = chain->source ? chain->source : x;
        return chain->source == x;
    }
    int at = 0;
    while (at < chain->count && chain->steps[at] != x)
        at++;
    if (at == MOST_STEPS || chain->reads[at]++)
        return at < MOST_STEPS;
    chain->steps[chain->count++] = x;
    chain->copies += x->kind == PRIM_CONCAT || x->in[0]->kind == PRIM_VIEW;
    for (int i = 0; i < x->in_count; i++)
        if (!trace(p, chain, x->in[i]))
            return false;
    return true;
}

/* It must replace more than one copy, or a copy and the one that a product would make of a view. */
static bool pays(const Rewriter *r, const Chain *chain)
{
    const Prim *end = chain->steps[0];
    bool joins = false, is_private = true;
    for (int i = 0; i < chain->count; i++) {
        const Prim *step = chain->steps[i];
        joins |= step->kind == PRIM_CONCAT;
        if (i > 0 && (step->kind == PRIM_CONCAT || step->in[0] != chain->source))
            is_private &= use_count(r, step) <= chain->reads[i];
    }
    const bool crops = shape_count(&end->shape) < shape_count(&chain->source->shape);
    return is_private && (joins ? chain->copies > 1 : crops && chain->copies > 0);
}

/* Which of the source's rows each of x's is, or -1 for zeros. */
static Prim *table_for(Program *p, const Chain *chain, const Prim *x)
{
    Shape shape = x->shape;
    shape.dims[shape.rank - 1] = 1;
    if (x->is_constant)
        return prim_fill(p, KILN_I64, &shape, -1);
    if (x == chain->source)
        return prim_reshape(p, prim_iota(p, &SHAPE(shape_count(&shape)), 0), &shape);
    if (x->kind == PRIM_VIEW) {
        const RowView view = with_width(x, 1);
        return prim_view(p, table_for(p, chain, x->in[0]), &view.shape, &view.access);
    }
    Prim **pieces = NEW_ARRAY(p->arena, Prim *, x->in_count);
    for (int i = 0; i < x->in_count; i++)
        pieces[i] = table_for(p, chain, x->in[i]);
    return prim_concat(p, pieces, x->in_count, x->attr.axis);
}

static Prim *rows_at(Program *p, Prim *x, Prim *table)
{
    const int last = (int)table->shape.rank - 1;
    Shape shape = table->shape;
    Access access = {0};
    shape.dims[last] = from_last(&x->shape, 0);
    access.strides[last] = 1;
    Prim *offsets = prim_binary(p, SCALAR_MUL, table, prim_integer(p, KILN_I64, shape.dims[last]));
    return prim_gather(p, x, offsets, &shape, &access);
}

/* A norm treats each row alone, so it can gather its input instead, and no kernel is left that only moves rows. */
static Prim *gathered(Rewriter *r, const Chain *chain, Prim *table)
{
    Program *p = r->p;
    Prim *source = chain->source;
    int reads = 0;
    for (int i = 0; i < chain->count; i++)
        for (int j = 0; j < chain->steps[i]->in_count; j++)
            reads += chain->steps[i]->in[j] == source;
    Prim *input = use_count(r, source) <= reads ? normalized_input(p, source) : NULL;
    if (!input)
        return rows_at(p, source, table);
    Prim *norm = norm_of_other_rows(p, source, input, rows_at(p, input, table));
    if (!chain->has_zeros)
        return norm;
    Prim *is_padding = prim_binary(p, SCALAR_LESS, table, prim_integer(p, KILN_I64, 0));
    return prim_select(p, is_padding, prim_number(p, norm->type, 0), norm);
}

Prim *gather_rows(Rewriter *r, Prim *prim)
{
    Chain chain = {.width = prim->shape.rank ? from_last(&prim->shape, 0) : 0};
    if (chain.width < NARROWEST || !is_computed_in_fp32(prim->type) || !moves_rows(prim, chain.width))
        return prim;
    const Prims readers = original_readers(r, r->original);
    for (int i = 0; i < readers.count; i++)
        if (readers.items[i] && (moves_rows(readers.items[i], chain.width) || readers.items[i]->kind == PRIM_ATTENTION))
            return prim;
    if (!trace(r->p, &chain, prim) || !chain.source || !pays(r, &chain))
        return prim;
    return gathered(r, &chain, table_for(r->p, &chain, prim));
}
