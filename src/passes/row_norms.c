#include "passes/row_norms.h"

enum { DEEPEST = 24 };

/* One value for each row, repeated along it. */
static bool spreads_along_rows(const Prim *x)
{
    if (x->kind != PRIM_VIEW || x->is_constant || !x->shape.rank)
        return false;
    Shape rows = x->shape;
    rows.dims[rows.rank - 1] = 1;
    return shape_equal(&x->in[0]->shape, &rows) && access_is_dense(&x->attr.view, &rows);
}

static bool reduces_rows(const Prim *x)
{
    return x->kind == PRIM_REDUCE && x->attr.reduce.axes == 1U << (x->shape.rank - 1);
}

static bool depends_only_on(Program *p, Prim *x, const Prim *input, int depth)
{
    if (x == input || x->is_constant)
        return x == input || vector_along(p, x, (int)x->shape.rank - 1);
    if (depth == DEEPEST || (x->kind != PRIM_MAP && !reduces_rows(x) && !spreads_along_rows(x)))
        return false;
    for (int i = 0; i < x->in_count; i++)
        if ((i == 0 || x->in[i] != x->in[0]) && !depends_only_on(p, x->in[i], input, depth + 1))
            return false;
    return true;
}

Prim *normalized_input(Program *p, Prim *norm)
{
    Prim *x = norm;
    while (x->kind == PRIM_MAP && (x->in_count == 1 || (x->in_count == 2 && x->in[1]->is_constant)))
        x = x->in[0];
    if ((!is_map(x, SCALAR_MUL) && !is_map(x, SCALAR_DIV)) || !spreads_along_rows(x->in[1]))
        return NULL;
    x = x->in[0];
    if (is_map(x, SCALAR_SUB) && spreads_along_rows(x->in[1]))
        x = x->in[0];
    while (is_exact_cast(x))
        x = x->in[0];
    return depends_only_on(p, norm, x, 0) ? x : NULL;
}

Prim *norm_of_other_rows(Program *p, Prim *norm, const Prim *input, Prim *rows)
{
    if (norm == input)
        return rows;
    const int last = (int)rows->shape.rank - 1;
    Shape shape = rows->shape;
    shape.dims[last] = from_last(&norm->shape, 0);
    if (norm->is_constant)
        return prim_broadcast(p, vector_along(p, norm, (int)norm->shape.rank - 1), &shape);
    Prim *in[3];
    for (int i = 0; i < norm->in_count; i++)
        in[i] = i > 0 && norm->in[i] == norm->in[0] ? in[0] : norm_of_other_rows(p, norm->in[i], input, rows);
    if (norm->kind == PRIM_VIEW)
        return prim_broadcast(p, in[0], &shape);
    return norm->kind == PRIM_REDUCE ? prim_reduce(p, norm->attr.reduce.op, in[0], 1U << last)
                                     : prim_rebuild(p, norm, in);
}
