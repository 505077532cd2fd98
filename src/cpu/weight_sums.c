#include "cpu/weight_sums.h"

#include <stdlib.h>

#include "base/vector.h"
#include "cpu/operands.h"
#include "primitives/evaluate.h"

int64_t contraction_depth(const Kernel *kernel)
{
    const Shape *weights = &kernel->operands[1].shape;
    return kernel->kind == KERNEL_CONV ? shape_span(weights, 1, weights->rank) : from_last(weights, 1);
}

VECTORISED static void add_filter(int64_t *total, int64_t *magnitude, const int8_t *codes, int64_t count)
{
    int64_t sum = 0, absolute_sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += codes[i];
        absolute_sum += abs(codes[i]);
    }
    *total = sum;
    *magnitude = absolute_sum;
}

VECTORISED static void add_row(int64_t *restrict totals, int64_t *restrict magnitudes, const int8_t *codes,
                               int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        totals[i] += codes[i];
        magnitudes[i] += abs(codes[i]);
    }
}

static WeightSums *sum_weights(Arena *arena, Arena *scratch, const Plan *plan, const Kernel *kernel)
{
    const Operand *weights = &kernel->operands[1];
    const int64_t columns = from_last(&kernel->space, 0), depth = shape_count(&weights->shape) / columns;
    const Tensor whole = constant_evaluate(scratch, plan->buffers.items[weights->buffer].constant);
    const int8_t *codes = in_order(scratch, whole.data, weights);
    int64_t *totals = NEW_ARRAY(scratch, int64_t, columns), *magnitudes = NEW_ARRAY(scratch, int64_t, columns);
    if (kernel->kind == KERNEL_CONV) {
        for (int64_t i = 0; i < columns; i++)
            add_filter(&totals[i], &magnitudes[i], codes + i * depth, depth);
    } else {
        for (int64_t i = 0; i < depth; i++)
            add_row(totals, magnitudes, codes + i * columns, columns);
    }
    WeightSums *sums = NEW(arena, WeightSums);
    int32_t *wrapped = NEW_ARRAY(arena, int32_t, columns);
    sums->totals = wrapped;
    for (int64_t i = 0; i < columns; i++) {
        wrapped[i] = (int32_t)totals[i];
        sums->heaviest.both_signs = max_i64(sums->heaviest.both_signs, magnitudes[i]);
        sums->heaviest.one_sign = max_i64(sums->heaviest.one_sign, (magnitudes[i] + llabs(totals[i])) / 2);
    }
    return sums;
}

static uint64_t key_of(const Plan *plan, const Kernel *kernel)
{
    static const char purpose[] = "weight sums";
    return hash_bytes(purpose, sizeof purpose, hash_number(kernel->kind, operand_key(plan, &kernel->operands[1])));
}

const WeightSums *shared_weight_sums(const Draft *draft)
{
    Shared *shared = share(draft->arena, draft->sharing, key_of(draft->plan, draft->task->kernel));
    Arena *scratch = begin_filling(draft->arena, shared);
    if (scratch) {
        shared->contents = sum_weights(shared->arena, scratch, draft->plan, draft->task->kernel);
        arena_destroy(scratch);
    }
    return shared->contents;
}

/* ---- What a device remembers. Several threads may plan at once. ---- */

typedef struct Known {
    Arena *arena;
    pthread_mutex_t lock;
    Table heaviest;
} Known;

Known *known_create(Arena *arena)
{
    return arena_copy(arena, &(Known){arena_create(arena), PTHREAD_MUTEX_INITIALIZER}, sizeof(Known));
}

typedef struct Lookup {
    const Problem *problem;
    const Heaviest *found;
} Lookup;

static Status look_up(void *state, Error *err)
{
    (void)err;
    Lookup *lookup = state;
    const Problem *problem = lookup->problem;
    Known *known = problem->known;
    const uint64_t key = key_of(problem->plan, problem->kernel);
    lookup->found = table_get(&known->heaviest, &key, sizeof key);
    if (lookup->found)
        return KILN_OK;
    Arena *scratch = arena_create(problem->plan->arena);
    const WeightSums *sums = sum_weights(scratch, scratch, problem->plan, problem->kernel);
    Heaviest *heaviest = arena_copy(known->arena, &sums->heaviest, sizeof *heaviest);
    arena_destroy(scratch);
    table_set(known->arena, &known->heaviest, &key, sizeof key, heaviest);
    lookup->found = heaviest;
    return KILN_OK;
}

Heaviest heaviest_weights(const Problem *problem)
{
    Lookup lookup = {problem};
    Error err;
    const Status status = guarded_under(&problem->known->lock, look_up, &lookup, &err);
    if (status != KILN_OK)
        raise_error(status, "%s", err.message);
    return *lookup.found;
}
