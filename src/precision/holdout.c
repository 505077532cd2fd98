#include "precision/holdout.h"

#include <math.h>

#include "cpu/cpu.h"
#include "graph/hash.h"
#include "ops/traits.h"
#include "precision/probe.h"

enum { FEWEST_BATCHES = 4 };

/* ---- The inventory ---- */

typedef struct Listing {
    Arena *arena;
    Inventory *inventory;
    Table rows_seen; /* by their hashes */
} Listing;

/* An input with fewer rows goes whole with each of the others'. */
static uint64_t hash_row(const Samples *samples, const Sample *sample, int64_t row, int64_t rows)
{
    uint64_t hash = 0;
    for (int i = 0; i < samples->model->graph->inputs.count; i++) {
        Tensor part = sample->inputs[i];
        if (rows > 1 && part.shape.rank && part.shape.dims[0] >= rows) {
            part.shape.dims[0] = 1;
            part.data = (char *)part.data + row * tensor_bytes(&part);
        }
        hash_tensor(&hash, &part);
    }
    return hash;
}

static void count_different_rows(Listing *listing, const Sample *sample, int64_t rows)
{
    Inventory *inventory = listing->inventory;
    for (int64_t row = 0; row < rows; row++) {
        if (inventory->different_count == FEWEST_SAMPLES)
            return;
        const uint64_t hash = hash_row(inventory->samples, sample, row, rows);
        inventory->different_count += !table_get(&listing->rows_seen, &hash, sizeof hash);
        table_set(listing->arena, &listing->rows_seen, &hash, sizeof hash, listing);
    }
}

static Status list_batch(void *state, Arena *scratch, const Sample *sample, Error *err)
{
    (void)err;
    Listing *listing = state;
    Inventory *inventory = listing->inventory;
    const int batch = sample->index;
    inventory->rows[batch] = sample_rows(inventory->samples, sample);
    inventory->has_nan |= input_with_nan(scratch, inventory->samples, sample) != NULL;
    inventory->sample_count += inventory->rows[batch];
    count_different_rows(listing, sample, inventory->rows[batch]);
    for (int i = 0; i < inventory->samples->model->graph->inputs.count; i++)
        hash_tensor(&inventory->hashes[batch], &sample->inputs[i]);
    const int *original = table_get(&inventory->by_hash, &inventory->hashes[batch], sizeof(uint64_t));
    inventory->originals[batch] = original ? *original : batch;
    table_set(listing->arena, &inventory->by_hash, &inventory->hashes[batch], sizeof(uint64_t),
              &inventory->originals[batch]);
    return KILN_OK;
}

Status take_inventory(Arena *arena, const Samples *samples, const Reporter *reporter, Inventory *inventory, Error *err)
{
    const int count = samples_count(samples);
    *inventory = (Inventory){samples, .rows = NEW_ARRAY(arena, int64_t, count),
                             .hashes = NEW_ARRAY(arena, uint64_t, count), .originals = NEW_ARRAY(arena, int, count)};
    if (samples->invented)
        return KILN_OK;
    return samples_visit(arena, samples, reporter, "Reading the data", list_batch, &(Listing){arena, inventory}, err);
}

bool inventory_repeats(const Inventory *inventory, const Inventory *other)
{
    const int count = samples_count(other->samples);
    int repeated = 0;
    for (int batch = 0; batch < count; batch++)
        repeated += table_get(&inventory->by_hash, &other->hashes[batch], sizeof(uint64_t)) != NULL;
    return 2 * repeated > count;
}

/* ---- Branches ---- */

typedef struct Paths {
    uint64_t *by_batch; /* a hash of the way that it goes at each If */
    int count;
} Paths;

static Status observe_conditions(void *state, const NamedTensors *conditions, Error *err)
{
    (void)err;
    Paths *paths = state;
    for (int i = 0; i < conditions->count; i++)
        hash_tensor(&paths->by_batch[paths->count], &conditions->items[i].tensor);
    paths->count++;
    return KILN_OK;
}

static Status find_paths(Arena *arena, const Samples *samples, const EngineOptions *options, uint64_t **by_batch,
                         Error *err)
{
    Paths paths = {NEW_ARRAY(arena, uint64_t, samples_count(samples))};
    *by_batch = paths.by_batch;
    Arena *scratch = arena_create(arena);
    Probe probe;
    TRY(probe_create(scratch, samples->model, &probe, err));
    for (const Node *node = samples->model->graph->first; node; node = node->next)
        if (node_has(node, OP_BRANCHES))
            probe_output(&probe, probe_cast(&probe, node_input(table_get_name(&probe.nodes, node->name), 0), KILN_F32));
    TRY(probe_run(&probe, samples, options, "Following branches", observe_conditions, &paths, err));
    arena_destroy(scratch);
    return KILN_OK;
}

/* ---- Rows ---- */

/* Whether `alone` is the first half of `paired`, give or take another kernel's rounding. */
static bool is_first_half(const Tensor *alone, const Tensor *paired)
{
    const double tolerance = 0.02;
    Shape doubled = alone->shape;
    doubled.dims[0] *= 2;
    if (!doubled.rank || !shape_equal(&doubled, &paired->shape))
        return false;
    double squared_error = 0, squares = 0;
    for (int64_t i = 0; i < shape_count(&alone->shape); i++) {
        const double value = tensor_get(alone, i);
        if (isfinite(value)) {
            squared_error += pow(value - tensor_get(paired, i), 2);
            squares += value * value;
        }
    }
    return squared_error <= tolerance * tolerance * squares;
}

/* The first axis may be time, or the nodes of a graph. It is a batch if a row's results ignore the other rows. */
static Status find_if_rows_are_apart(Arena *scratch, const Inventory *inventory, const EngineOptions *options,
                                     bool *are_apart, Error *err)
{
    const Samples *samples = inventory->samples;
    int largest = 0;
    for (int batch = 0; batch < samples_count(samples); batch++)
        largest = inventory->rows[batch] > inventory->rows[largest] ? batch : largest;
    Sample sample;
    TRY(samples_read(scratch, samples, largest, &sample, err));
    *are_apart = inventory->rows[largest] > 1 && sample_can_be_cut(samples, &sample);
    if (!*are_apart)
        return KILN_OK;

    EngineOptions on_cpu = *options; /* which compiles nothing for these shapes */
    on_cpu.backend = &cpu_backend;
    Engine *engine;
    Runner runner;
    TRY(engine_create(scratch, samples->model, &on_cpu, &engine, err));
    TRY(runner_create(scratch, engine, samples, &runner, err));
    NamedTensors outputs[2] = {0};
    for (int i = 0; i < 2; i++) {
        const Sample part = sample_cut(scratch, samples, &sample, (const int64_t[]){0, 1}, i + 1);
        const Status status = runner_run(scratch, &runner, &part, &outputs[i], err);
        if (status == KILN_BAD_MODEL || status == KILN_BAD_DATA) {
            *are_apart = false;
            return KILN_OK;
        }
        TRY(status);
    }
    for (int i = 0; i < outputs[0].count; i++)
        *are_apart &= is_first_half(&outputs[0].items[i].tensor, &outputs[1].items[i].tensor);
    return KILN_OK;
}

/* ---- Dealing ---- */

typedef enum SampleRole { CALIBRATES, TRIES, IS_HELD_OUT } SampleRole;

Shares shares_with(double held_out, const char *saved_outputs, const Model *model, const EngineOptions *shipping)
{
    Shares shares = {held_out, .keeps_batches = saved_outputs != NULL};
    if (!shipping->warns_outside_range)
        return shares;
    for (int i = 0; i < model->graph->inputs.count; i++)
        if (shipping->shapes.min[i].rank && input_has_rows(model->graph->inputs.items[i]))
            shares.fewest_rows = max_i64(shares.fewest_rows, shipping->shapes.min[i].dims[0]);
    return shares;
}

/* Multiples of the golden ratio spread each role evenly, in step with no period of the data. The first four places
 * have every role that is wanted. */
static SampleRole role_at(const Shares *shares, int64_t place)
{
    const double golden = 0.6180339887498949, turn = fmod((double)(place + 1) * golden, 1);
    if (shares->held_out > 0 && (place == 1 || turn < shares->held_out))
        return IS_HELD_OUT;
    if (shares->trial > 0 && (place == 3 || turn < shares->held_out + shares->trial))
        return TRIES;
    return CALIBRATES;
}

static void give(Arena *arena, DataSplit *split, SampleRole role, Selection selection, int64_t rows)
{
    Samples *const shares[] = {&split->calibration, &split->trial, &split->held_out};
    int64_t *const counts[] = {&split->calibration_count, &split->trial_count, &split->held_out_count};
    PUSH(arena, shares[role]->selected, selection);
    *counts[role] += rows;
}

static DataSplit empty_split(const Inventory *inventory)
{
    return (DataSplit){*inventory->samples, *inventory->samples, *inventory->samples, *inventory->samples};
}

DataSplit whole_split(const Inventory *inventory, const char *obstacle)
{
    DataSplit split = empty_split(inventory);
    split.calibration_count = inventory->sample_count;
    split.obstacle = obstacle;
    return split;
}

/* The batches that take each path are dealt out on their own, and a repeated batch goes where its original did. */
static DataSplit deal_batches(Arena *arena, const Inventory *inventory, const Shares *shares, const uint64_t *paths)
{
    const int count = samples_count(inventory->samples);
    DataSplit split = empty_split(inventory);
    SampleRole *roles = NEW_ARRAY(arena, SampleRole, count);
    Table dealt_by_path = {0};
    int distinct = 0, lone_paths = 0;
    for (int batch = 0; batch < count; batch++) {
        if (inventory->originals[batch] == batch) {
            int *dealt = table_get(&dealt_by_path, &paths[batch], sizeof *paths);
            if (!dealt)
                table_set(arena, &dealt_by_path, &paths[batch], sizeof *paths, dealt = NEW(arena, int));
            lone_paths += (*dealt == 0) - (*dealt == 1);
            roles[batch] = role_at(shares, (*dealt)++);
            distinct++;
        }
        const SampleRole role = roles[inventory->originals[batch]];
        give(arena, &split, role, (Selection){batch}, inventory->rows[batch]);
        if (role != IS_HELD_OUT)
            PUSH(arena, split.choosing.selected, (Selection){batch});
    }
    if (distinct < FEWEST_BATCHES)
        return whole_split(inventory, "the data has too few different batches to hold some out");
    if (lone_paths)
        return whole_split(inventory, "only one batch of the data takes some branch of the model");
    return split;
}

/* The rows of a batch that have any of the roles from `first` to `last`. */
static Selection rows_with_roles(Arena *arena, const Shares *shares, int batch, int64_t rows, SampleRole first,
                                 SampleRole last)
{
    int64_t *chosen = NEW_ARRAY(arena, int64_t, rows), count = 0;
    for (int64_t row = 0; row < rows; row++)
        if (role_at(shares, row) >= first && role_at(shares, row) <= last)
            chosen[count++] = row;
    return (Selection){batch, chosen, count};
}

/* A batch that would leave too small a part calibrates whole. */
static DataSplit deal_rows(Arena *arena, const Inventory *inventory, const Shares *shares)
{
    DataSplit split = empty_split(inventory);
    for (int batch = 0; batch < samples_count(inventory->samples); batch++) {
        const int64_t rows = inventory->rows[batch];
        Selection parts[IS_HELD_OUT + 1];
        bool is_cut = rows > 1;
        for (SampleRole role = CALIBRATES; role <= IS_HELD_OUT; role++) {
            parts[role] = rows_with_roles(arena, shares, batch, rows, role, role);
            is_cut &= !parts[role].row_count || parts[role].row_count >= shares->fewest_rows;
        }
        if (!is_cut) {
            give(arena, &split, CALIBRATES, (Selection){batch}, rows);
            PUSH(arena, split.choosing.selected, (Selection){batch});
            continue;
        }
        for (SampleRole role = CALIBRATES; role <= IS_HELD_OUT; role++)
            if (parts[role].row_count)
                give(arena, &split, role, parts[role], parts[role].row_count);
        PUSH(arena, split.choosing.selected, rows_with_roles(arena, shares, batch, rows, CALIBRATES, TRIES));
    }
    return split;
}

/* Batches of very different sizes can leave the shares far from what was wanted. */
static bool is_fair(const Inventory *inventory, const Shares *shares, const DataSplit *split)
{
    const double wanted = (shares->held_out + shares->trial) * (double)inventory->sample_count,
                 spared = (double)(split->held_out_count + split->trial_count);
    return spared >= wanted / 3 && (double)split->calibration_count >= (double)inventory->sample_count / 3;
}

Status split_data(Arena *arena, const Inventory *inventory, const Shares *shares, const EngineOptions *options,
                  DataSplit *split, Error *err)
{
    *split = whole_split(inventory, "the data has too few samples to hold some out");
    if (inventory->different_count < FEWEST_SAMPLES)
        return KILN_OK;
    uint64_t *paths;
    TRY(find_paths(arena, inventory->samples, options, &paths, err));
    *split = deal_batches(arena, inventory, shares, paths);
    if (is_fair(inventory, shares, split) || shares->keeps_batches)
        return KILN_OK;

    Arena *scratch = arena_create(arena);
    bool are_apart;
    TRY(find_if_rows_are_apart(scratch, inventory, options, &are_apart, err));
    arena_destroy(scratch);
    if (!are_apart)
        return KILN_OK;
    const DataSplit by_rows = deal_rows(arena, inventory, shares);
    if (is_fair(inventory, shares, &by_rows))
        *split = by_rows;
    return KILN_OK;
}
