/* A GPU runs a recurrence in one block, or in one cluster. Weights that are far too large for those are better
 * multiplied by the whole device, although that costs two launches a step. */
#include "ops/cells.h"
#include "passes/passes.h"

/* Beyond this, the plan would take too long to make. */
enum { MOST_STEPS = 2048 };

Prim *unroll_recurrences(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_RECUR || !r->most_recurrent_bytes)
        return prim;
    const Recurrence *recurrence = &prim->attr.recur;
    const RecurrenceSizes n = recurrence_sizes(recurrence, &prim->in[RECUR_INPUTS]->shape);
    /* Without tensor cores, a step's product is slower too. */
    const int64_t most = dtype_size(prim->type) > 2 ? 2 * r->most_recurrent_bytes : r->most_recurrent_bytes;
    if (recurrence->cell * n.size * n.size * dtype_size(prim->type) <= most || n.steps > MOST_STEPS)
        return prim;
    Prim *in[RECUR_OPERAND_COUNT];
    for (int i = 0; i < RECUR_OPERAND_COUNT; i++)
        in[i] = prim->in[i]->shape.rank ? prim->in[i] : NULL;
    r->p->origin = prim->origins.count ? prim->origins.items[0] : NULL;
    const Recurred result = unroll_recurrence(r->p, recurrence, in);
    r->p->origin = NULL;
    Prim *parts[] = {result.outputs, NULL, NULL};
    parts[1] = unsqueeze(r->p, result.hidden, 0);
    parts[2] = unsqueeze(r->p, result.memory, 0);
    return prim_concat(r->p, parts, 1 + cell_state_count(recurrence->cell), 0);
}
