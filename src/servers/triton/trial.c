#include "servers/triton/trial.h"

#include <string.h>

int64_t most_rows(const kiln_engine *engine)
{
    int64_t most = kiln_engine_input_count(engine) ? INT32_MAX : 0;
    for (int i = 0; i < kiln_engine_input_count(engine); i++) {
        const kiln_port *port = kiln_engine_input(engine, i);
        if (port->rank < 1 || port->dims[0] != -1)
            return 0;
        if (port->max_dims[0] < most)
            most = port->max_dims[0];
    }
    for (int i = 0; i < kiln_engine_output_count(engine); i++) {
        const kiln_port *port = kiln_engine_output(engine, i);
        if (port->rank == 0 || (port->rank > 0 && port->dims[0] != -1))
            return 0;
    }
    return most;
}

typedef struct Trial {
    kiln_engine *engine;
    Scratch scratch;
    kiln_context *context;
} Trial;

/* Zeros and ones suit nearly any input: pixels, masks, token numbers and indices. */
static void fill_row(char *row, size_t bytes, kiln_dtype type, uint64_t seed)
{
    static const uint64_t float_ones[] = {
        [KILN_F16] = 0x3c00, [KILN_BF16] = 0x3f80, [KILN_F32] = 0x3f800000, [KILN_F64] = 0x3ff0000000000000};
    const bool is_float = type == KILN_F16 || type == KILN_BF16 || type == KILN_F32 || type == KILN_F64;
    const uint64_t one = is_float ? float_ones[type] : 1;
    const size_t size = kiln_tensor_bytes(&(kiln_tensor){type});
    uint64_t state = seed;
    for (size_t at = 0; at < bytes; at += size) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        if (at ? state >> 63 : seed % 2) /* rows of one element differ too */
            memcpy(row + at, &one, size);
    }
}

/* At the engine's usual shapes. With `seeds` there are two rows, each made from its seed. */
static Failure *run_trial(Trial *trial, const int *seeds, const kiln_tensor **outputs)
{
    const int count = kiln_engine_input_count(trial->engine);
    kiln_tensor *inputs;
    ALLOCATE(&trial->scratch, inputs, count);
    for (int i = 0; i < count; i++) {
        const kiln_port *port = kiln_engine_input(trial->engine, i);
        int64_t *dims;
        char *data;
        ALLOCATE(&trial->scratch, dims, MOST_AXES);
        for (int axis = 0; axis < port->rank; axis++)
            dims[axis] = seeds && axis == 0 ? 2 : port->opt_dims[axis];
        inputs[i] = (kiln_tensor){port->type, port->rank, dims};
        const size_t bytes = kiln_tensor_bytes(&inputs[i]);
        ALLOCATE(&trial->scratch, data, bytes);
        inputs[i].data = data;
        if (seeds) {
            fill_row(data, bytes / 2, port->type, seeds[0]);
            fill_row(data + bytes / 2, bytes / 2, port->type, seeds[1]);
        }
    }
    if (!trial->context)
        TRY_KILN(kiln_context_create, trial->engine, &trial->context);
    TRY_KILN(kiln_context_run, trial->context, inputs, count, outputs);
    return NULL;
}

static void end_trial(Trial *trial)
{
    kiln_context_destroy(trial->context);
    scratch_free(&trial->scratch);
}

static Failure *check_two_rows(const Trial *trial, const kiln_tensor *outputs)
{
    for (int i = 0; i < kiln_engine_output_count(trial->engine); i++)
        if (outputs[i].rank < 1 || outputs[i].dims[0] != 2)
            return failure(ERROR_UNSUPPORTED, "the first axis of \"%s\" does not follow that of the inputs",
                           kiln_engine_output(trial->engine, i)->name);
    return NULL;
}

/* The same shapes run the same kernels, so a row that nothing else touches keeps every bit. */
static Failure *compare_trials(Trial *trial)
{
    static const int first_seeds[] = {1, 3}, other_seeds[2][2] = {{1, 4}, {4, 3}}; /* which keep row 0, and row 1 */
    const int count = kiln_engine_output_count(trial->engine);
    const kiln_tensor *outputs;
    char **first;
    size_t *sizes;
    ALLOCATE(&trial->scratch, first, count);
    ALLOCATE(&trial->scratch, sizes, count);
    TRY(run_trial(trial, first_seeds, &outputs));
    TRY(check_two_rows(trial, outputs));
    for (int i = 0; i < count; i++) {
        sizes[i] = kiln_tensor_bytes(&outputs[i]);
        ALLOCATE(&trial->scratch, first[i], sizes[i]);
        if (sizes[i])
            memcpy(first[i], outputs[i].data, sizes[i]);
    }
    for (int row = 0; row < 2; row++) {
        TRY(run_trial(trial, other_seeds[row], &outputs));
        TRY(check_two_rows(trial, outputs));
        for (int i = 0; i < count; i++) {
            const size_t half = sizes[i] / 2;
            if (kiln_tensor_bytes(&outputs[i]) != sizes[i] ||
                (half && memcmp(first[i] + row * half, (const char *)outputs[i].data + row * half, half) != 0))
                return failure(ERROR_UNSUPPORTED, "a row of \"%s\" changes with the other rows of the inputs",
                               kiln_engine_output(trial->engine, i)->name);
        }
    }
    return NULL;
}

Failure *check_rows_are_independent(kiln_engine *engine)
{
    Trial trial = {engine};
    Failure *failed = compare_trials(&trial);
    end_trial(&trial);
    return failed;
}

Failure *find_output_rank(kiln_engine *engine, int index, int *rank)
{
    Trial trial = {engine};
    const kiln_tensor *outputs;
    Failure *failed = run_trial(&trial, NULL, &outputs);
    if (!failed)
        *rank = outputs[index].rank;
    end_trial(&trial);
    return failed;
}
