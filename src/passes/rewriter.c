#include "passes/rewriter.h"

typedef struct Trace {
    int uses;
    Prim *replacement; /* where its origins go if it dies */
} Trace;

typedef struct Traces {
    Arena *scratch;
    Rule *rule;
    Prims *readers; /* by old id */
    Prim **copies;  /* by old id */
    VEC(Trace) of;  /* by new id */
    bool has_replacements;
    Table memos;
} Traces;

static Trace *trace_of(Traces *traces, const Prim *prim)
{
    while (traces->of.count <= prim->id)
        PUSH(traces->scratch, traces->of, (Trace){0});
    return &traces->of.items[prim->id];
}

int use_count(const Rewriter *r, const Prim *prim)
{
    return (int)max_i64(1, trace_of(r->traces, prim)->uses);
}

Prim *in_place_of(Rewriter *r, const Prim *old, Prim *made)
{
    trace_of(r->traces, old)->replacement = made;
    return made;
}

void **rule_memo(Rewriter *r, uint64_t key)
{
    void **memo = (void **)table_get(&r->traces->memos, &key, sizeof key);
    if (!memo) {
        memo = NEW(r->traces->scratch, void *);
        table_set(r->traces->scratch, &r->traces->memos, &key, sizeof key, (void *)memo);
    }
    return memo;
}

Prims original_readers(const Rewriter *r, const Prim *original)
{
    return r->traces->readers[original->id];
}

/* The last contraction that the rule has made, or else whatever computes its result. */
static Prim *choose_replacement(const Program *p, int first_new, Prim *result)
{
    for (int id = p->prims.count - 1; id >= first_new; id--)
        if (is_contraction(p->prims.items[id]))
            return p->prims.items[id];
    while (result->kind == PRIM_VIEW)
        result = result->in[0];
    return result;
}

Prim *rewritten(Rewriter *r, const Prim *original)
{
    Traces *traces = r->traces;
    if (traces->copies[original->id])
        return traces->copies[original->id];
    Prim **in = NEW_ARRAY(traces->scratch, Prim *, original->in_count);
    for (int i = 0; i < original->in_count; i++)
        in[i] = rewritten(r, original->in[i]);
    Prim *copy = prim_rebuild(r->p, original, in), *result = copy;
    const int first_new = r->p->prims.count;
    if (!copy->is_constant && copy->kind == original->kind) {
        const Prim *outer = r->original;
        r->original = original;
        result = traces->rule(r, copy);
        r->original = outer;
    }
    if (result != copy)
        trace_of(traces, copy)->replacement = choose_replacement(r->p, first_new, result);
    traces->has_replacements |= result != copy;
    /* If it has become one of its operands, that loses a reader as it gains these. */
    int *uses = &trace_of(traces, result)->uses;
    *uses += traces->readers[original->id].count - (*uses && result != copy);
    return traces->copies[original->id] = result;
}

static void move_origins(Traces *traces, Program *p)
{
    const Prims *readers = find_readers(traces->scratch, p);
    for (int id = p->prims.count - 1; id >= 0; id--) {
        const Prim *prim = p->prims.items[id];
        Prim *replacement = readers[id].count ? NULL : trace_of(traces, prim)->replacement;
        if (!replacement)
            continue;
        for (int i = 0; i < prim->in_count; i++)
            if (!trace_of(traces, prim->in[i])->replacement)
                trace_of(traces, prim->in[i])->replacement = replacement;
    }
    for (int id = 0; id < p->prims.count; id++) {
        Prim *prim = p->prims.items[id], *replacement = prim;
        for (int step = 0; step < p->prims.count; step++) {
            if (!replacement || readers[replacement->id].count)
                break;
            replacement = trace_of(traces, replacement)->replacement;
        }
        if (replacement && replacement != prim && !prim->is_constant)
            prim_add_origins(p, replacement, &prim->origins);
    }
}

/* The rule sees the program as its own copy. What it builds is left there, unread. */
bool rule_changes_program(Program *program, Rule *rule, Rewriter r)
{
    Arena *scratch = arena_create(program->arena);
    const int count = program->prims.count, note_count = r.notes->count;
    Traces traces = {scratch,
                     rule,
                     find_readers(scratch, program),
                     program->prims.items,
                     {NEW_ARRAY(scratch, Trace, count), count, count}};
    for (int id = 0; id < count; id++)
        traces.of.items[id].uses = traces.readers[id].count;
    r.p = program;
    r.traces = &traces;
    bool changes = false;
    for (int id = 0; id < count; id++) {
        Prim *prim = program->prims.items[id];
        const bool is_offered = !prim->is_constant && (traces.readers[id].count || prim->kind == PRIM_INPUT);
        r.original = prim;
        if (is_offered && rule(&r, prim) != prim) {
            changes = true;
            r.notes->count = note_count;
            break;
        }
    }
    arena_destroy(scratch);
    return changes;
}

Program *rewrite_program(Arena *arena, const Program *from, Rule *rule, Rewriter r)
{
    Arena *scratch = arena_create(arena);
    Traces traces = {scratch, rule, find_readers(scratch, from), NEW_ARRAY(scratch, Prim *, from->prims.count)};
    r.p = program_create(arena);
    r.traces = &traces;
    table_reserve(arena, &r.p->by_fingerprint, from->prims.count);
    for (int id = 0; id < from->prims.count; id++)
        if (traces.readers[id].count || from->prims.items[id]->kind == PRIM_INPUT)
            rewritten(&r, from->prims.items[id]);
    for (int i = 0; i < from->outputs.count; i++)
        PUSH(arena, r.p->outputs, traces.copies[from->outputs.items[i]->id]);
    if (traces.has_replacements)
        move_origins(&traces, r.p);
    arena_destroy(scratch);
    return r.p;
}

bool is_read_by_maps_alone(const Rewriter *r, const Prim *original)
{
    const Prims readers = original_readers(r, original);
    for (int i = 0; i < readers.count; i++)
        if (!readers.items[i] || readers.items[i]->kind != PRIM_MAP)
            return false;
    return true;
}

const Prim *sole_reader(const Rewriter *r, const Prim *original)
{
    const Prims readers = original_readers(r, original);
    return readers.count == 1 ? readers.items[0] : NULL;
}

const Prim *column_step_after(Rewriter *r, const Prim *original, ScalarOp op)
{
    const Prim *step = sole_reader(r, original);
    const bool suits = step && is_map(step, op) && step->type == KILN_F32 && step->in[1]->is_constant;
    return suits && column_constant(r->p, rewritten(r, step->in[1])) ? step : NULL;
}
