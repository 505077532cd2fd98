#include "passes/row_norms.h"

enum { DEEPEST = 24 };

/* One value for each row, repeated along it. */
static bool spreads_along_rows(const Prim *x)
{
    if (x->kind != PRIM_VIEW || x->is_constant || !x->shape.rank)
        return false;
    Shape rows = x->shape;
    rows.dims[rows.rank - 1] = 1;
    const Shape *from = &x->in[0]->shape;
    return from->rank && from_last(from, 0) == 1 && shape_count(from) == shape_count(&rows) &&
           access_is_dense(&x->attr.view, &rows);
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
    Prim *in[3] = {0};
    for (int i = 0; i < norm->in_count; i++)
        in[i] = i > 0 && norm->in[i] == norm->in[0] ? in[0] : norm_of_other_rows(p, norm->in[i], input, rows);
    if (norm->kind == PRIM_VIEW)
        return prim_broadcast(p, in[0], &shape);
    return norm->kind == PRIM_REDUCE ? prim_reduce(p, norm->attr.reduce.op, in[0], 1U << last)
                                     : prim_rebuild(p, norm, in);
}

/* ---- LayerNorm, step by step ---- */

bool only_regroups_rows(const Prim *x)
{
    return is_reshape(x) && x->shape.rank && x->in[0]->shape.rank &&
           from_last(&x->shape, 0) == from_last(&x->in[0]->shape, 0);
}

static const Prim *same_rows(const Prim *x)
{
    while (is_loose_cast(x) || only_regroups_rows(x))
        x = x->in[0];
    return x;
}

static bool is_literal(const Prim *x, double number)
{
    x = under_views(x);
    return x->kind == PRIM_CONSTANT && shape_count(&x->shape) == 1 && tensor_get(x->value, 0) == number;
}

/* What it is the mean of, or null. */
static const Prim *averaged(const Prim *mean)
{
    mean = same_rows(mean);
    const Prim *sum = is_map(mean, SCALAR_DIV) ? mean->in[0] : mean;
    const bool is_mean = sum != mean && reduces_rows(sum) && sum->attr.reduce.op == SCALAR_ADD &&
                         is_literal(mean->in[1], (double)from_last(&sum->in[0]->shape, 0));
    return is_mean ? same_rows(sum->in[0]) : NULL;
}

/* Steps under `x op constant`, if it is that and the constant varies only along the last axis. */
static const Prim *take_constant(const Prim **x, ScalarOp op)
{
    const Prim *map = same_rows(*x);
    if (!is_map(map, op))
        return NULL;
    const int which = map->in[0]->is_constant ? 0 : 1;
    const Prim *constant = map->in[which];
    bool suits = constant->is_constant;
    for (int axis = 0; axis < map->shape.rank - 1; axis++)
        suits &= map->shape.dims[axis] == 1 || (constant->kind == PRIM_VIEW && !constant->attr.view.strides[axis]);
    if (!suits)
        return NULL;
    *x = map->in[1 - which];
    return constant;
}

/* What a value is divided by in each row, or null. */
static const Prim *row_divisor(const Prim *map)
{
    if ((!is_map(map, SCALAR_MUL) && !is_map(map, SCALAR_DIV)) || !spreads_along_rows(map->in[1]))
        return NULL;
    const Prim *row = same_rows(map->in[1]->in[0]);
    if (is_map(map, SCALAR_DIV))
        return row;
    return is_map(row, SCALAR_DIV) && is_literal(row->in[0], 1) ? same_rows(row->in[1]) : NULL;
}

bool match_layer_norm(const Prim *prim, LayerNorm *norm)
{
    norm->bias = take_constant(&prim, SCALAR_ADD);
    norm->gain = take_constant(&prim, SCALAR_MUL);
    norm->standardized = same_rows(prim);
    const Prim *deviation = row_divisor(norm->standardized);
    if (!deviation || !is_map(deviation, SCALAR_SQRT))
        return false;
    const Prim *variance = deviation->in[0], *centred = same_rows(norm->standardized->in[0]);
    norm->epsilon = take_constant(&variance, SCALAR_ADD);
    const Prim *square = averaged(variance);
    if (!norm->epsilon || !square || !is_map(square, SCALAR_MUL) || square->in[0] != square->in[1] ||
        same_rows(square->in[0]) != centred || !is_map(centred, SCALAR_SUB) || !spreads_along_rows(centred->in[1]))
        return false;
    norm->x = centred->in[0];
    while (is_exact_cast(norm->x) || only_regroups_rows(norm->x))
        norm->x = norm->x->in[0];
    return averaged(centred->in[1]->in[0]) == same_rows(norm->x);
}
