/* Computes maps, reductions and concatenations in the order in which their operands lie, and puts the view after them.
 * So the transpositions around convolutions cancel, and what follows a product stays next to it. */
#include "passes/passes.h"

/* The axes of a view from the widest stride to the narrowest. False if they are in that order already, or if it is
 * broadcast, and so says nothing about the best order. Axes of extent 1 stay where they are. */
static bool memory_order(const Prim *view, int *order)
{
    if (view->kind != PRIM_VIEW || view->is_constant)
        return false;
    const int64_t *strides = view->attr.view.strides;
    bool is_permuted = false;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        order[axis] = axis;
        if (view->shape.dims[axis] > 1 && strides[axis] <= 0)
            return false;
        if (!strides[axis])
            continue;
        for (int earlier = 0; earlier < axis; earlier++) {
            if (strides[order[earlier]] && strides[order[earlier]] < strides[order[axis]]) {
                const int wider = order[axis];
                order[axis] = order[earlier];
                order[earlier] = wider;
                is_permuted = true;
            }
        }
    }
    return is_permuted;
}

static bool follows_contraction(const Prim *prim)
{
    enum { LONGEST_CHAIN = 32 };
    for (int length = 0; length < LONGEST_CHAIN; length++) {
        if (prim->kind != PRIM_MAP)
            break;
        const Prim *latest = prim->in[0];
        for (int i = 1; i < prim->in_count; i++)
            if (prim->in[i]->kind != PRIM_VIEW && !prim->in[i]->is_constant &&
                (latest->kind == PRIM_VIEW || latest->is_constant || prim->in[i]->id > latest->id))
                latest = prim->in[i];
        prim = latest;
    }
    return is_contraction(prim);
}

static bool is_view_of_view(const Prim *prim)
{
    return prim->kind == PRIM_VIEW && prim->in[0]->kind == PRIM_VIEW;
}

static Prim *sink_from_map(Program *p, Prim *map);

static Prim *sink_reshape(Program *p, Prim *map, const Prim *reshape)
{
    const Prim *base = reshape->in[0];
    int order[MAX_RANK];
    if (!follows_contraction(memory_order(base, order) ? base->in[0] : base))
        return map;
    Prim *in[3];
    for (int i = 0; i < map->in_count; i++) {
        in[i] = prim_reshape(p, map->in[i], &base->shape);
        if (is_view_of_view(in[i]) && !is_view_of_view(map->in[i]))
            return map;
    }
    Prim *sunk = prim_rebuild(p, map, in);
    return prim_reshape(p, base->kind == PRIM_VIEW ? sink_from_map(p, sunk) : sunk, &map->shape);
}

/* A reshape of a transposition, as in an exported group norm, is one strided view once the right axes are split. */
static bool split_reshaped_transposition(const Prim *view, Shape *split)
{
    if (!is_view_of_view(view) || view->is_constant ||
        shape_count(&view->shape) != shape_count(&view->in[0]->in[0]->shape))
        return false;
    const Prim *inner = view->in[0];
    int last = (int)inner->shape.rank - 1;
    while (last > 0 && inner->shape.dims[last] == 1)
        last--;
    return last > 0 && inner->attr.view.strides[last] > 1 && inner->in[0]->kind != PRIM_VIEW &&
           split_to_compose(&view->shape, &view->attr.view, inner, split);
}

static Prim *in_split_shape(Program *p, const Prim *map, const Shape *split)
{
    Prim *in[3];
    for (int i = 0; i < map->in_count; i++)
        in[i] = prim_reshape(p, map->in[i], split);
    return prim_reshape(p, sink_from_map(p, prim_rebuild(p, map, in)), &map->shape);
}

static Prim *in_order(Program *p, Prim *prim, const int *order)
{
    int back[MAX_RANK] = {0};
    for (int axis = 0; axis < prim->shape.rank; axis++)
        back[order[axis]] = axis;
    Prim **in = NEW_ARRAY(p->arena, Prim *, prim->in_count);
    for (int i = 0; i < prim->in_count; i++)
        in[i] = prim_transpose(p, prim->in[i], order);
    if (prim->kind == PRIM_CONCAT)
        return prim_transpose(p, prim_concat(p, in, prim->in_count, back[prim->attr.axis]), back);
    Prim *sunk = prim_rebuild(p, prim, in);
    for (int i = 0; i < prim->in_count; i++)
        if (sunk->kind == PRIM_MAP && is_reshape(in[i]) && in[i]->in[0]->kind != PRIM_VIEW)
            sunk = sink_reshape(p, sunk, in[i]);
    return prim_transpose(p, sunk, back);
}

/* The operand that was computed last decides, since it is the one that could share a kernel; but an enlarged one
 * yields to one of full size. */
static Prim *sink_from_map(Program *p, Prim *map)
{
    if (map->kind != PRIM_MAP)
        return map;
    const Prim *leader = NULL;
    int latest = -1, order[MAX_RANK] = {0};
    for (int i = 0; i < map->in_count; i++) {
        const Prim *base = map->in[i];
        while (base->kind == PRIM_VIEW)
            base = base->in[0];
        const int claim = base->id + (shape_count(&base->shape) >= shape_count(&map->shape) ? p->prims.count : 0);
        if (!base->is_constant && claim > latest) {
            leader = map->in[i];
            latest = claim;
        }
    }
    if (!leader)
        return map;
    Prim *sunk = is_reshape(leader) ? sink_reshape(p, map, leader) : map;
    Shape split;
    if (sunk != map)
        return sunk;
    if (split_reshaped_transposition(leader, &split) && split.rank > map->shape.rank)
        return in_split_shape(p, map, &split);
    return memory_order(leader, order) ? in_order(p, map, order) : map;
}

static Prim *sink_from_reduction(Program *p, Prim *reduce)
{
    Prim *x = reduce->in[0];
    uint32_t axes = reduce->attr.reduce.axes, sorted_axes = 0;
    Shape split;
    if (split_reshaped_transposition(x, &split)) {
        axes = split_axes(&x->shape, axes, &split);
        x = prim_reshape(p, x, &split);
    }
    int order[MAX_RANK] = {0}, back[MAX_RANK] = {0};
    if (!memory_order(x, order) || shape_count(&x->shape) != shape_count(&x->in[0]->shape))
        return reduce;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        back[order[axis]] = axis;
        sorted_axes |= (axes >> order[axis] & 1) << axis;
    }
    Prim *sunk = prim_reduce(p, reduce->attr.reduce.op, prim_transpose(p, x, order), sorted_axes);
    return prim_reshape(p, prim_transpose(p, sunk, back), &reduce->shape);
}

static int count_views(const Prim *prim)
{
    int count = 0;
    for (; prim->kind == PRIM_VIEW; prim = prim->in[0])
        count++;
    return count;
}

/* Views that do not compose as they stand may do so by way of a shape with more axes. */
static Prim *fewer_views(Program *p, Prim *view)
{
    Prim *finer = view;
    Shape split;
    while (is_view_of_view(finer) && split_to_compose(&finer->shape, &finer->attr.view, finer->in[0], &split) &&
           split.rank > finer->shape.rank)
        finer = prim_reshape(p, finer, &split);
    Prim *same = prim_reshape(p, finer, &view->shape);
    return count_views(same) < count_views(view) ? same : view;
}

/* An output keeps its own order, and its pieces are better transposed on their way to it than afterwards. */
static bool is_output(const Rewriter *r, const Prim *original)
{
    const Prims readers = original_readers(r, original);
    return readers.count == 1 &&
           (!readers.items[0] || (is_exact_cast(readers.items[0]) && is_output(r, readers.items[0])));
}

Prim *sink_views(Rewriter *r, Prim *prim)
{
    if (count_views(prim) > 2)
        return fewer_views(r->p, prim);
    if (prim->kind == PRIM_REDUCE)
        return sink_from_reduction(r->p, prim);
    if (prim->kind != PRIM_CONCAT)
        return sink_from_map(r->p, prim);
    if (is_output(r, r->original))
        return prim;
    const Prim *leader = NULL;
    int order[MAX_RANK] = {0};
    for (int i = 0; i < prim->in_count; i++)
        if (memory_order(prim->in[i], order) &&
            (!leader || shape_count(&prim->in[i]->shape) > shape_count(&leader->shape)))
            leader = prim->in[i];
    return leader && memory_order(leader, order) ? in_order(r->p, prim, order) : prim;
}
