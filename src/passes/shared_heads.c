#include "passes/shared_heads.h"

#include <string.h>

enum { MOST_QUERIES = 16 }; /* a mask is then repeated for the group, and must stay smaller than the cache */

Shape scores_shape(const AttentionOperands *operands)
{
    Shape scores = operands->q->shape;
    scores.dims[scores.rank - 1] = from_last(&operands->k->shape, 1);
    return scores;
}

bool is_decoding_step(const Shape *scores)
{
    return from_last(scores, 1) <= MOST_QUERIES && from_last(scores, 0) > from_last(scores, 1);
}

/* x with the axes of `rows` but the last. */
static Prim *with_rows(Program *p, Prim *x, Shape rows)
{
    rows.dims[rows.rank - 1] = from_last(&x->shape, 0);
    return prim_reshape(p, x, &rows);
}

static void reshape_queries(Program *p, AttentionOperands *operands, const Shape *rows)
{
    const Shape old = scores_shape(operands);
    operands->q = with_rows(p, operands->q, *rows);
    Shape scores = *rows;
    scores.dims[scores.rank - 1] = from_last(&old, 0);
    for (int part = 0; part < PART_COUNT; part++) {
        Prim *x = operands->parts[part];
        if (!x)
            continue;
        if (part != PART_BIAS && part != PART_SECOND_BIAS)
            operands->parts[part] = with_rows(p, x, *rows);
        else if (shape_equal(&x->shape, &old) || !divides_like_scores(&x->shape, &scores))
            operands->parts[part] = prim_reshape(p, x, &scores);
    }
}

/* If x is a view of a view, and would be one view with its batch in more axes, gives all operands those. */
static bool split_batch_for(Program *p, AttentionOperands *operands, const Prim *x)
{
    Shape split;
    if (!x || x->kind != PRIM_VIEW || x->in[0]->kind != PRIM_VIEW ||
        !split_to_compose(&x->shape, &x->attr.view, x->in[0], &split) || split.rank == x->shape.rank ||
        from_last(&split, 0) != from_last(&x->shape, 0) || from_last(&split, 1) != from_last(&x->shape, 1))
        return false;
    split.dims[split.rank - 2] = from_last(&operands->q->shape, 1);
    reshape_queries(p, operands, &split);
    split.dims[split.rank - 2] = from_last(&operands->k->shape, 1);
    operands->k = with_rows(p, operands->k, split);
    operands->v = with_rows(p, operands->v, split);
    return true;
}

static bool repeats_along(const Prim *x, int axis)
{
    return x->kind == PRIM_VIEW && x->shape.dims[axis] > 1 && !x->attr.view.strides[axis];
}

static Shape without_axis(Shape shape, int axis)
{
    memmove(shape.dims + axis, shape.dims + axis + 1, (--shape.rank - axis) * sizeof *shape.dims);
    shape.dims[shape.rank] = 0;
    return shape;
}

static void stack_group(Program *p, AttentionOperands *operands)
{
    const int axis = (int)operands->q->shape.rank - 3;
    if (axis < 0 || !repeats_along(operands->k, axis) || !repeats_along(operands->v, axis))
        return;
    Shape rows = without_axis(operands->q->shape, axis);
    rows.dims[axis] *= operands->q->shape.dims[axis];
    reshape_queries(p, operands, &rows);
    rows = without_axis(operands->k->shape, axis);
    operands->k = with_rows(p, prim_slice(p, operands->k, axis, 0, 1, 1), rows);
    operands->v = with_rows(p, prim_slice(p, operands->v, axis, 0, 1, 1), rows);
}

void share_key_heads(Program *p, AttentionOperands *operands, bool stacks)
{
    Prim *const *const viewed[] = {&operands->k, &operands->v, &operands->q, &operands->parts[PART_MASK],
                                   &operands->parts[PART_KEEP]};
    for (int i = 0; i < COUNT_OF(viewed); i++)
        while (split_batch_for(p, operands, *viewed[i]))
            continue;
    const Shape scores = scores_shape(operands);
    if (stacks && is_decoding_step(&scores))
        stack_group(p, operands);
}
