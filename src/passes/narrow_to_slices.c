/* Drops work whose result is never read. Where only a slice of a tensor is used, such as a class token, whatever is
 * computed for that tensor alone is computed for the slice alone. */
#include <string.h>

#include "passes/passes.h"

enum { MOST_PRIMS = 256 };

typedef struct Member {
    Prim *prim, *sliced;
    int axis, reads;
    bool is_inside; /* it is computed again, on slices; otherwise it is only sliced */
} Member;

typedef struct Cone {
    int64_t start, count;
    Member members[MOST_PRIMS];
    int size;
} Cone;

/* The axis of a view's operand that is its `axis`, whole and with nothing else mixed in; or -1. */
static int viewed_axis(const Prim *view, int axis)
{
    const Shape *from = &view->in[0]->shape;
    const int64_t *strides = view->attr.view.strides, extent = view->shape.dims[axis], outer = strides[axis] * extent;
    if (strides[axis] <= 0)
        return -1;
    int64_t reach = view->attr.view.offset % outer;
    for (int other = 0; other < view->shape.rank; other++) {
        if (strides[other] < 0)
            return -1;
        reach += other == axis ? 0 : strides[other] % outer * (view->shape.dims[other] - 1);
    }
    if (reach >= strides[axis])
        return -1;
    for (int at = 0; at < from->rank; at++)
        if (from->dims[at] == extent && shape_span(from, at + 1, from->rank) == strides[axis])
            return at;
    return -1;
}

enum { WHOLE = -1, REFUSED = -2 };

/* A bias of attention may divide the queries among several axes. */
static bool has_other_axes(const Prim *attention)
{
    for (int i = 3; i < attention->in_count; i++) {
        const Shape *shape = &attention->in[i]->shape;
        if (shape->rank != attention->shape.rank ||
            memcmp(shape->dims, attention->shape.dims, (shape->rank - 1) * sizeof *shape->dims) != 0)
            return true;
    }
    return false;
}

/* Along which axis operand `which` is sliced with the result. */
static int operand_axis(const Prim *prim, int which, int axis)
{
    const int rank = (int)prim->shape.rank;
    switch (prim->kind) {
    case PRIM_VIEW:
        return !prim->attr.view.strides[axis] ? WHOLE : viewed_axis(prim, axis) < 0 ? REFUSED : viewed_axis(prim, axis);
    case PRIM_MAP:
    case PRIM_REDUCE:
        return axis;
    case PRIM_MATMUL:
        return axis < prim->in[1]->shape.rank - 2 || axis == rank - 1 ? REFUSED : which ? WHOLE : axis;
    case PRIM_ATTENTION:
        return axis != rank - 2 || has_other_axes(prim) ? REFUSED : which == 1 || which == 2 ? WHOLE : axis;
    default:
        return REFUSED;
    }
}

static Member *member_for(Cone *cone, Prim *prim, int axis)
{
    for (int i = 0; i < cone->size; i++)
        if (cone->members[i].prim == prim && cone->members[i].axis == axis)
            return &cone->members[i];
    cone->members[cone->size] = (Member){prim, .axis = axis};
    return &cone->members[cone->size++];
}

/* A primitive joins once all its readers have. Says whether any contraction did. */
static bool grow(const Rewriter *r, Cone *cone, Prim *prim, int axis)
{
    Member *member = member_for(cone, prim, axis);
    if (++member->reads != use_count(r, prim) || prim->is_constant || operand_axis(prim, 0, axis) == REFUSED ||
        cone->size > MOST_PRIMS - 2 * MAX_OPERANDS)
        return false;
    member->is_inside = true;
    for (int i = 0; i < prim->in_count; i++)
        if (operand_axis(prim, i, axis) != WHOLE)
            member_for(cone, prim->in[i], operand_axis(prim, i, axis));
    bool saves = is_contraction(prim);
    for (int i = 0; i < prim->in_count; i++)
        if (operand_axis(prim, i, axis) != WHOLE)
            saves |= grow(r, cone, prim->in[i], operand_axis(prim, i, axis));
    return saves;
}

/* The same view, of an operand whose axis has been cut to the slice. */
static Prim *sliced_view(Program *p, const Cone *cone, const Prim *view, int axis, Prim *operand)
{
    Shape shape = view->shape;
    Access access = view->attr.view;
    const int64_t outer = access.strides[axis] * shape.dims[axis], shorter = access.strides[axis] * cone->count;
    shape.dims[axis] = cone->count;
    if (!outer)
        return prim_view(p, operand, &shape, &access);
    for (int at = 0; at < shape.rank; at++)
        access.strides[at] =
            shape.dims[at] == 1 ? 0 : access.strides[at] / outer * shorter + access.strides[at] % outer;
    access.offset = access.offset / outer * shorter + access.offset % outer;
    return prim_view(p, operand, &shape, &access);
}

static Prim *sliced(Program *p, Cone *cone, Prim *prim, int axis)
{
    Member *member = member_for(cone, prim, axis);
    if (member->sliced || !member->is_inside)
        return member->sliced ? member->sliced : prim_slice(p, prim, axis, cone->start, cone->count, 1);
    Prim *in[MAX_OPERANDS] = {0};
    for (int i = 0; i < prim->in_count; i++)
        in[i] = operand_axis(prim, i, axis) == WHOLE ? prim->in[i]
                                                     : sliced(p, cone, prim->in[i], operand_axis(prim, i, axis));
    member->sliced = prim->kind == PRIM_VIEW ? sliced_view(p, cone, prim, axis, in[0]) : prim_rebuild(p, prim, in);
    prim_add_origins(p, member->sliced, &prim->origins);
    return member->sliced;
}

/* Finds an axis of the operand along which a view reads one index alone. */
Prim *narrow_to_slices(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_VIEW)
        return prim;
    Prim *whole = prim->in[0];
    for (int axis = 0; axis < whole->shape.rank - 1; axis++) {
        const int64_t inner = shape_span(&whole->shape, axis + 1, whole->shape.rank),
                      outer = inner * whole->shape.dims[axis];
        Access access = prim->attr.view;
        Cone cone = {access.offset % outer / inner, 1};
        int64_t reach = access.offset % inner;
        access.offset = access.offset / outer * inner + reach;
        for (int at = 0; at < prim->shape.rank; at++) {
            reach += access.strides[at] < 0 ? inner : access.strides[at] % outer * (prim->shape.dims[at] - 1);
            access.strides[at] = access.strides[at] / outer * inner + access.strides[at] % outer;
        }
        if (outer > inner && reach < inner && grow(r, &cone, whole, axis))
            return prim_view(r->p, sliced(r->p, &cone, whole, axis), &prim->shape, &access);
    }
    return prim;
}
