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
    Recurrence by_step = *recurrence;
    by_step.is_batch_major = false;
    const int batch_axis = recurrence->is_batch_major ? 0 : 1;
    in[RECUR_INPUTS] = prim_move_axis(r->p, in[RECUR_INPUTS], batch_axis, 1);
    const Recurred result = unroll_recurrence(r->p, &by_step, in);
    r->p->origin = NULL;
    Prim *parts[3] = {prim_reshape(r->p, prim_move_axis(r->p, result.outputs, 1, batch_axis), &result.outputs->shape)};
    parts[1] = unsqueeze(r->p, result.hidden, 0);
    parts[2] = unsqueeze(r->p, result.memory, 0);
    return prim_concat(r->p, parts, 1 + cell_state_count(recurrence->cell), 0);
}
