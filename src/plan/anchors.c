/* What fusion must know of each primitive before it starts: the contraction, or the reduction, that it follows. */
#include "plan/groups.h"

enum { FEW_COLUMNS = 8 };

/* By id: the maps that combine several gathers, as an interpolation does, and those that follow them. An epilogue has
 * too few warps to wait for so many loads. */
static const bool *find_interpolations(Arena *arena, const Program *program, const Prims *readers)
{
    bool *gathers = NEW_ARRAY(arena, bool, program->prims.count);
    bool *interpolates = NEW_ARRAY(arena, bool, program->prims.count);
    for (int id = 0; id < program->prims.count; id++) {
        const Prim *prim = program->prims.items[id];
        gathers[id] = prim->kind == PRIM_GATHER && !prim->is_constant && prim->in[1]->is_constant;
        if (prim->kind != PRIM_MAP)
            continue;
        for (int i = 0; i < prim->in_count; i++) {
            const int operand = prim->in[i]->id;
            if (readers[operand].count > 1)
                continue;
            interpolates[id] |= interpolates[operand] || (gathers[id] && gathers[operand]);
            gathers[id] |= gathers[operand];
        }
    }
    return interpolates;
}

/* What escapes is stored, so it should not have been widened first, unless it has few columns. A reduction can as well
 * do the widening, and what follows it, as it loads. */
static bool widens_too_early(const Prim *prim, const Prim *exit, const Prims *readers)
{
    if (!is_exact_cast(prim) || (prim->shape.rank && from_last(&prim->shape, 0) < FEW_COLUMNS))
        return false;
    const Prim *reader = readers[exit->id].count == 1 ? readers[exit->id].items[0] : NULL;
    return exit == prim || (reader && reader->kind == PRIM_REDUCE && exit->type == prim->type);
}

/* Maps form clusters from which only one value escapes. A cluster that holds a contraction is its epilogue. */
void find_anchors(Fusion *fusion, const Program *program)
{
    const Prim **exits = NEW_ARRAY(fusion->scratch, const Prim *, program->prims.count);
    const Prims *readers = find_readers(fusion->scratch, program);
    const bool *interpolates = find_interpolations(fusion->scratch, program, readers);
    for (int i = 0; i < program->outputs.count; i++)
        exits[program->outputs.items[i]->id] = program->outputs.items[i];
    for (int id = program->prims.count - 1; id >= 0; id--) {
        const Prim *prim = program->prims.items[id];
        if (!exits[id])
            continue;
        const bool absorbs = prim->kind == PRIM_MAP && !widens_too_early(prim, exits[id], readers) &&
                             !is_map(prim, SCALAR_CHECK_INDEX) && !interpolates[id];
        for (int i = 0; i < prim->in_count; i++) {
            const Prim **exit = &exits[prim->in[i]->id];
            *exit = absorbs && (!*exit || *exit == exits[id]) ? exits[id] : prim->in[i];
        }
    }
    for (int id = 0; id < program->prims.count; id++) {
        const Prim *prim = program->prims.items[id];
        Decision *decision = &fusion->decisions[id];
        decision->anchor = is_contraction(prim) ? prim : NULL;
        decision->row_source = prim->kind == PRIM_REDUCE ? prim : NULL;
        if (is_reshape(prim))
            decision->row_source = fusion->decisions[prim->in[0]->id].row_source;
        if (prim->kind == PRIM_VIEW && fusion->decisions[prim->in[0]->id].row_source &&
            repeating_axes(&prim->shape, &prim->attr.view))
            decision->row_view = prim;
        if (prim->kind != PRIM_MAP)
            continue;
        for (int i = 0; i < prim->in_count; i++) {
            const Decision *operand = &fusion->decisions[prim->in[i]->id];
            if (operand->anchor && exits[prim->in[i]->id] == exits[id] &&
                (!decision->anchor || operand->anchor->id > decision->anchor->id))
                decision->anchor = operand->anchor;
            decision->row_source = decision->row_source ? decision->row_source : operand->row_source;
            if (operand->row_view && (!decision->row_view || operand->row_view->id > decision->row_view->id))
                decision->row_view = operand->row_view;
        }
    }
}
