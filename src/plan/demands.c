#include "plan/demands.h"

enum { LONGEST_STRIDED_ROW = 256 };

bool is_whole(const Shape *space, const Access *access, int64_t count)
{
    return access_is_dense(access, space) && shape_count(space) == count;
}

uint32_t repeating_axes(const Shape *space, const Access *access)
{
    uint32_t axes = 0;
    for (int axis = 0; axis < space->rank; axis++)
        axes |= (uint32_t)(space->dims[axis] > 1 && !access->strides[axis]) << axis;
    return axes;
}

bool reads_through(const Demand *wanted, const Prim *prim, const Access *inner, int64_t inner_count)
{
    Access both;
    return access_compose(&wanted->group->space, &wanted->access, &prim->shape, inner, &both) &&
           (!wanted->group->needs_whole || is_whole(&wanted->group->space, &both, inner_count));
}

/* The axes along which a group moves through a primitive, from the widest stride to the narrowest. Returns how many,
 * or -1 unless they lead through each element once. */
static int sort_axes(const Demand *wanted, const Prim *prim, int *axes)
{
    const Shape *space = &wanted->group->space;
    const int64_t *strides = wanted->access.strides;
    int count = 0;
    for (int64_t stride = shape_count(&prim->shape); stride > 1; stride = strides[axes[count++]]) {
        int axis = 0;
        while (axis < space->rank && (space->dims[axis] == 1 || strides[axis] * space->dims[axis] != stride))
            axis++;
        if (axis == space->rank)
            return -1;
        axes[count] = axis;
    }
    int moving = 0;
    for (int axis = 0; axis < space->rank; axis++)
        moving += space->dims[axis] > 1 && strides[axis];
    return moving == count && !wanted->access.offset ? count : -1;
}

bool reads_each_once(const Demand *wanted, const Prim *prim)
{
    int axes[MAX_RANK];
    return sort_axes(wanted, prim, axes) >= 0;
}

bool destination_of(const Demand *copy, const Prim *prim, Access *destination)
{
    const Group *group = copy->group;
    if (group->is_operand || uncut(copy->group)->size || shape_count(&group->space) != shape_count(&prim->shape))
        return false;
    int axes[MAX_RANK];
    Shape sorted = {sort_axes(copy, prim, axes)};
    if (sorted.rank < 0)
        return false;
    Access write = {group->place.access.offset};
    for (int i = 0; i < sorted.rank; i++) {
        write.strides[i] = group->place.access.strides[axes[i]];
        sorted.dims[i] = group->space.dims[axes[i]];
    }
    const Access dense = access_dense(&prim->shape);
    return access_compose(&prim->shape, &dense, &sorted, &write, destination);
}

/* ---- Reductions ---- */

bool reduced_access(const Group *group, const Prim *reduce, const Access *result, Access *operand)
{
    const Shape *from = &reduce->in[0]->shape;
    Shape row = *from, walked = group->space;
    Access to_row = access_dense(from), in_row = to_row, along;
    for (int axis = 0; axis < from->rank; axis++) {
        const bool is_reduced = reduce->attr.reduce.axes >> axis & 1;
        row.dims[axis] = is_reduced ? from->dims[axis] : 1;
        (is_reduced ? to_row.strides : in_row.strides)[axis] = 0;
    }
    for (int axis = 0; axis < walked.rank; axis++)
        walked.dims[axis] = group->reduced_axes >> axis & 1 ? walked.dims[axis] : 1;
    const Access dense = access_dense(&walked);
    if (shape_count(&walked) != shape_count(&row) || !access_compose(&walked, &dense, &row, &in_row, &along) ||
        !access_compose(&group->space, result, &reduce->shape, &to_row, operand))
        return false;
    for (int axis = 0; axis < walked.rank; axis++)
        operand->strides[axis] += along.strides[axis];
    return true;
}

static bool add_reduced_axes(Group *group, const Prim *reduce)
{
    const Shape *from = &reduce->in[0]->shape;
    for (int axis = 0; axis < from->rank; axis++) {
        if (from->dims[axis] == reduce->shape.dims[axis])
            continue;
        if (group->space.rank == MAX_RANK)
            return false;
        group->reduced_axes |= 1U << group->space.rank;
        group->space.dims[group->space.rank++] = from->dims[axis];
    }
    return true;
}

/* A group can compute a reduction if it walks that reduction's rows: either it repeats the result along them already,
 * as a softmax does, or they are added to its space. */
bool take_on_rows(Group *group, const Prim *reduce, const Access *access)
{
    Group trial = *group;
    trial.reduced_axes = repeating_axes(&group->space, access);
    if (group->anchor || group->cuts || group->cut_from ||
        (group->reduced_axes && group->reduced_axes != trial.reduced_axes))
        return false;
    const Shape *from = &reduce->in[0]->shape;
    bool is_strided = trial.reduced_axes != 0;
    for (int axis = 0; axis < group->space.rank; axis++)
        is_strided &= !(trial.reduced_axes >> axis & 1 && group->place.access.strides[axis] <= 1);
    if (is_strided && shape_count(from) / shape_count(&reduce->shape) > LONGEST_STRIDED_ROW)
        return false;
    if (!trial.reduced_axes && !add_reduced_axes(&trial, reduce))
        return false;
    Access unused;
    if (!reduced_access(&trial, reduce, access, &unused))
        return false;
    *group = trial;
    return true;
}

/* ---- Concatenations ---- */

Group *uncut(Group *group)
{
    while (group->cut_from)
        group = group->cut_from;
    return group;
}

/* Reshapes a group's space so that one axis is the concatenation's, and returns that axis; or -1. */
static int isolate_axis(const Demand *wanted, const Prim *concat, Shape *reshaped)
{
    const Shape *space = &wanted->group->space;
    const int64_t extent = concat->shape.dims[concat->attr.axis],
                  inner = shape_span(&concat->shape, concat->attr.axis + 1, concat->shape.rank);
    if (space->rank + 2 > MAX_RANK)
        return -1;
    int found = -1;
    *reshaped = (Shape){0};
    for (int axis = 0; axis < space->rank; axis++) {
        const int64_t stride = wanted->access.strides[axis], reach = stride * space->dims[axis];
        if (found >= 0 || stride <= 0 || inner % stride || reach % (inner * extent)) {
            reshaped->dims[reshaped->rank++] = space->dims[axis];
            continue;
        }
        reshaped->dims[reshaped->rank++] = reach / (inner * extent);
        found = (int)reshaped->rank;
        reshaped->dims[reshaped->rank++] = extent;
        reshaped->dims[reshaped->rank++] = inner / stride;
    }
    if (found < 0)
        return -1;
    /* Nothing else may move along it. */
    const Access dense = access_dense(reshaped);
    Access access, index = {0}, expected = {0};
    index.strides[concat->attr.axis] = expected.strides[found] = 1;
    const bool composes = access_compose(reshaped, &dense, space, &wanted->access, &access) &&
                          access_compose(reshaped, &access, &concat->shape, &index, &access);
    return composes && access_equal(&access, &expected) ? found : -1;
}

bool cut_along(Arena *arena, const Demand *wanted, const Prim *concat, Demand *on_pieces)
{
    Group *whole = wanted->group;
    Shape reshaped;
    const int axis = isolate_axis(wanted, concat, &reshaped);
    if (axis < 0 || whole->anchor || whole->reduced_axes || whole->cuts)
        return false;
    Group *cuts = NEW_ARRAY(arena, Group, concat->in_count);
    Access from_start = access_dense(&reshaped);
    for (int i = 0; i < concat->in_count; i++) {
        Group *cut = &cuts[i];
        *cut = *whole;
        cut->cut_from = whole;
        cut->demanded = (Prims){0};
        cut->space = reshaped;
        cut->space.dims[axis] = concat->in[i]->shape.dims[concat->attr.axis];
        Access in_concat;
        on_pieces[i].group = cut;
        if (!access_compose(&cut->space, &from_start, &whole->space, &whole->in_root, &cut->in_root) ||
            !access_compose(&cut->space, &from_start, &whole->space, &whole->place.access, &cut->place.access) ||
            !access_compose(&cut->space, &from_start, &whole->space, &wanted->access, &in_concat) ||
            !piece_read(&cut->space, &in_concat, concat, &on_pieces[i].access))
            return false;
        from_start.offset += cut->space.dims[axis] * from_start.strides[axis];
    }
    whole->cuts = cuts;
    whole->cut_count = concat->in_count;
    return true;
}
