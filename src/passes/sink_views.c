/* Computes maps and concatenations in the order in which their operands lie, and puts the view after them. So the
 * transpositions around convolutions cancel, and what follows a product stays next to it. */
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
        for (int earlier = 0; strides[axis] && earlier < axis; earlier++) {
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
    for (int length = 0; length < LONGEST_CHAIN && prim->kind == PRIM_MAP; length++) {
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
    for (int i = 0; sunk->kind == PRIM_MAP && i < prim->in_count; i++)
        if (is_reshape(in[i]) && in[i]->in[0]->kind != PRIM_VIEW)
            sunk = sink_reshape(p, sunk, in[i]);
    return prim_transpose(p, sunk, back);
}

/* The operand that was computed last decides, since it is the one that could share a kernel; but an enlarged one
 * yields to one of full size. */
static Prim *sink_from_map(Program *p, Prim *map)
{
    const Prim *leader = NULL;
    int latest = -1, order[MAX_RANK] = {0};
    for (int i = 0; map->kind == PRIM_MAP && i < map->in_count; i++) {
        const Prim *base = map->in[i];
        while (base->kind == PRIM_VIEW)
            base = base->in[0];
        const int claim = base->id + (shape_count(&base->shape) >= shape_count(&map->shape) ? p->prims.count : 0);
        if (!base->is_constant && claim > latest) {
            leader = map->in[i];
            latest = claim;
        }
    }
    if (leader && memory_order(leader, order))
        return in_order(p, map, order);
    return leader && is_reshape(leader) ? sink_reshape(p, map, leader) : map;
}

Prim *sink_views(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_CONCAT)
        return sink_from_map(r->p, prim);
    const Prim *leader = NULL;
    int order[MAX_RANK] = {0};
    for (int i = 0; i < prim->in_count; i++)
        if (memory_order(prim->in[i], order) &&
            (!leader || shape_count(&prim->in[i]->shape) > shape_count(&leader->shape)))
            leader = prim->in[i];
    return leader && memory_order(leader, order) ? in_order(r->p, prim, order) : prim;
}
