#include "cpu/steps.h"

#include <omp.h>
#include <string.h>

#include "base/resources.h"
#include "cpu/sampling.h"
#include "cpu/shortcuts.h"
#include "cpu/vectors.h"
#include "primitives/blocks.h"

enum {
    TILE = 768,
    REDUCING_TILE = 1536, /* since a reduction does more once for each tile */
    STAGGER = 27 * 64,    /* or all slots would start in one set of the cache */
    WORTH_THREADS = 1 << 13,
};

/* A tile is a few rows of two axes. In a kernel with reductions, one of the two is reduced and the other is kept. */
struct Steps {
    const Step *items;
    int count;
    Shape space;
    Access *accesses; /* by step; that of the result is dense */
    int kept_rank;
    int row_axis, column_axis;
    int64_t rows, columns;
    size_t slot_bytes;         /* the same in all parts */
    const bool **sweeps;       /* by step: what sweep_at gives */
    const Shortcut *shortcuts; /* by step */
    const Steps *next;         /* the kernel's next part */
};

typedef struct Tile {
    int64_t index[MAX_RANK + 2];
    int64_t rows, columns;
} Tile;

/* A row that a step's slot holds over and over, such as a bias, which the next tile will often want too. */
typedef struct Repeat {
    int64_t start, rows, columns;
} Repeat;

typedef struct Worker {
    const Steps *steps;
    const Run *run;
    const char *results;
    const void **values;    /* by step: its slot, or the memory that it would have loaded */
    struct Repeat *repeats; /* by step */
    char *slots;            /* two for each step, and two to spare */
} Worker;

/* ---- Preparing ---- */

static Steps *prepare_part(Arena *arena, const Kernel *kernel)
{
    Shortcut *shortcuts = NEW_ARRAY(arena, Shortcut, kernel->steps.count);
    kernel = take_shortcuts(arena, kernel, shortcuts);
    Steps *steps = NEW(arena, Steps);
    *steps =
        (Steps){kernel->steps.items, kernel->steps.count, kernel->space, NEW_ARRAY(arena, Access, kernel->steps.count)};
    steps->shortcuts = shortcuts;
    Access **all = NEW_ARRAY(arena, Access *, steps->count);
    steps->sweeps = NEW_ARRAY(arena, const bool *, steps->count);
    for (int i = 0; i < steps->count; i++) {
        const Step *step = &steps->items[i];
        *(all[i] = &steps->accesses[i]) = step->kind == STEP_RESULT ? access_dense(&kernel->space) : step->access;
        steps->sweeps[i] = sweep_at(arena, kernel, i);
    }
    if (kernel->operand_count)
        access_coalesce(&steps->space, all, steps->count);
    while (steps->space.rank < 2) {
        steps->space = steps->space.rank ? SHAPE(1, steps->space.dims[0]) : SHAPE(1);
        for (int i = 0; i < steps->count; i++)
            *all[i] = (Access){all[i]->offset, {0, all[i]->strides[0]}};
    }
    const int last = (int)steps->space.rank - 1;
    steps->kept_rank = last + 1 - kernel->reduced_rank;
    steps->row_axis = kernel->reduced_rank ? steps->kept_rank - 1 : last - 1;
    steps->column_axis = last;
    if (kernel->reduced_rank && kernel_reduces_across(kernel)) {
        steps->column_axis = steps->row_axis;
        steps->row_axis = last;
    }
    const int64_t width = steps->space.dims[steps->column_axis];
    const int64_t points = kernel->reduced_rank ? REDUCING_TILE : TILE;
    steps->columns = min_i64(width, round_up(ceil_div(width, ceil_div(width, points)), 16));
    steps->rows = points / steps->columns;
    steps->slot_bytes = points * sizeof(Scalar) + STAGGER;
    return steps;
}

const Steps *steps_prepare(Arena *arena, const Kernel *kernel)
{
    const Steps *first = NULL;
    for (int i = kernel_part_count(kernel) - 1; i >= 0; i--) {
        Steps *part = prepare_part(arena, kernel_part(arena, kernel, i));
        part->next = first;
        first = part;
    }
    return first;
}

size_t steps_thread_bytes(const Steps *steps)
{
    int64_t count = 0;
    for (const Steps *part = steps; part; part = part->next)
        count = max_i64(count, part->count);
    return (2 * count + 2) * steps->slot_bytes + round_up(count * (int64_t)(sizeof(void *) + sizeof(Repeat)), 64);
}

DType steps_result_type(DType type)
{
    return type == KILN_I32 ? KILN_I32 : held_type(type);
}

bool steps_can_be_in_place(const Kernel *kernel)
{
    Access from_start = kernel_store(kernel)->access;
    from_start.offset = 0;
    return kernel_count_steps(kernel, STEP_STORE) == 1 && kernel_store(kernel)->type == KILN_F32 &&
           access_is_dense(&from_start, &kernel->space);
}

float *steps_in_place(const Steps *steps, const Run *run)
{
    const Step *store = &steps->items[steps->count - 1];
    return (float *)run->addresses[store->buffer] + store->access.offset;
}

/* ---- One step on one tile ---- */

static char *slot(const Worker *worker, int number)
{
    return worker->slots + (size_t)number * worker->steps->slot_bytes;
}

static char *spare_slot(const Worker *worker, int which)
{
    return slot(worker, 2 * worker->steps->count + which);
}

/* A tile's place in a buffer, in elements. */
typedef struct TilePlace {
    int64_t start, row_stride, column_stride;
    bool is_dense;
} TilePlace;

static TilePlace place_of(const Steps *steps, int step, const Tile *tile)
{
    const Access *access = &steps->accesses[step];
    TilePlace place = {access->offset, access->strides[steps->row_axis], access->strides[steps->column_axis]};
    for (int axis = 0; axis < steps->space.rank; axis++)
        place.start += tile->index[axis] * access->strides[axis];
    place.is_dense =
        (tile->columns == 1 || place.column_stride == 1) && (tile->rows == 1 || place.row_stride == tile->columns);
    return place;
}

static const void *load(const Worker *worker, int i, const char *buffer, DType type, const Tile *tile)
{
    const TilePlace place = place_of(worker->steps, i, tile);
    const int size = dtype_size(type);
    const DType held = held_type(type);
    const char *from = buffer + place.start * size;
    if (!place.is_dense || type != held) {
        Repeat *repeat = &worker->repeats[i];
        if (repeat->start == place.start && repeat->columns == tile->columns && repeat->rows >= tile->rows)
            return slot(worker, i);
        *repeat = (Repeat){place.start, place.row_stride ? 0 : tile->rows, tile->columns};
    }
    if (!place.is_dense) {
        char *packed = type == held ? slot(worker, i) : spare_slot(worker, 0);
        for (int64_t row = 0; row < tile->rows; row++) {
            if (type == KILN_F32 && !place.column_stride)
                vector_fill((float *)packed + row * tile->columns, ((const float *)from)[row * place.row_stride],
                            tile->columns);
            else
                block_collect(packed + row * tile->columns * size, from + row * place.row_stride * size,
                              place.column_stride, tile->columns, size);
        }
        from = packed;
    }
    if (type == held)
        return from;
    dtype_convert(slot(worker, i), held, from, type, tile->rows * tile->columns, false);
    return slot(worker, i);
}

static inline void copy_elements(char *to, int64_t stride, const char *from, int64_t count, int size)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * stride * size, from + i * size, size);
}

static void store(const Worker *worker, int i, const Tile *tile, const void *const *in)
{
    const Step *step = &worker->steps->items[i];
    const TilePlace place = place_of(worker->steps, i, tile);
    const int size = dtype_size(step->type);
    char *to = worker->run->addresses[step->buffer] + place.start * size;
    const char *from = in[0];
    const Shortcut *shortcut = &worker->steps->shortcuts[i];
    if (shortcut->kind != NO_SHORTCUT) {
        shortcut_apply(shortcut, place.is_dense ? to : spare_slot(worker, 0), in, tile->rows * tile->columns);
        from = spare_slot(worker, 0);
    } else if (from != to && (place.is_dense || step->type != held_type(step->type))) {
        dtype_convert(place.is_dense ? to : spare_slot(worker, 0), step->type, from, held_type(step->type),
                      tile->rows * tile->columns, false);
        from = spare_slot(worker, 0);
    }
    if (place.is_dense)
        return;
    for (int64_t row = 0; row < tile->rows; row++, to += place.row_stride * size, from += tile->columns * size) {
        if (place.column_stride == 1)
            memcpy(to, from, tile->columns * size);
        else
            copy_elements(to, place.column_stride, from, tile->columns, size);
    }
}

static inline void gather_row(char *to, const char *buffer, uint64_t buffer_count, const int64_t *offsets,
                              TilePlace place, int64_t count, int size)
{
    for (int64_t i = 0; i < count; i++) {
        static const Scalar zero;
        const uint64_t at = (uint64_t)offsets[i] + place.start + i * place.column_stride;
        memcpy(to + i * size, at < buffer_count ? buffer + at * size : (const char *)&zero, size);
    }
}

/* Whether a row of a tile is one run inside the buffer, as a row of a table of embeddings is. */
static bool is_one_run(const int64_t *offsets, TilePlace place, int64_t count, uint64_t buffer_count)
{
    const uint64_t first = (uint64_t)offsets[0] + place.start;
    return place.column_stride == 1 && first < buffer_count && (uint64_t)count <= buffer_count - first &&
           !memcmp(offsets, offsets + 1, (count - 1) * sizeof *offsets);
}

static void gather(const Worker *worker, int i, const Tile *tile, const int64_t *offsets)
{
    const Step *step = &worker->steps->items[i];
    const char *buffer = worker->run->addresses[step->buffer];
    const int64_t count = worker->run->plan->buffers.items[step->buffer].count, width = tile->columns;
    const int size = dtype_size(step->type);
    TilePlace place = place_of(worker->steps, i, tile);
    for (int64_t row = 0; row < tile->rows; row++, place.start += place.row_stride) {
        char *to = spare_slot(worker, 0) + row * width * size;
        if (is_one_run(offsets + row * width, place, width, count))
            memcpy(to, buffer + (offsets[row * width] + place.start) * size, width * size);
        else if (size == 4)
            gather_row(to, buffer, count, offsets + row * width, place, width, 4);
        else
            gather_row(to, buffer, count, offsets + row * width, place, width, size);
    }
    dtype_convert(slot(worker, i), held_type(step->type), spare_slot(worker, 0), step->type, tile->rows * width, false);
}

/* Through `stored`, which is then read as the step's type. */
static const void *convert(const Worker *worker, int i, const void *from, DType from_type, DType stored, int64_t count)
{
    const Step *step = &worker->steps->items[i];
    const bool saturates = step->kind == STEP_SCALAR && step->op == SCALAR_CAST_SATURATE;
    if (stored == step->type && vector_cast(slot(worker, i), stored, from, from_type, count))
        return slot(worker, i);
    dtype_convert(spare_slot(worker, 0), stored, from, held_type(from_type), count, saturates);
    dtype_convert(slot(worker, i), held_type(step->type), spare_slot(worker, 0), step->type, count, false);
    return slot(worker, i);
}

static const void *sample(const Worker *worker, int i, const Tile *tile, const float *y, const float *x)
{
    const Step *step = &worker->steps->items[i];
    const TilePlace place = place_of(worker->steps, i, tile);
    float *out = (float *)slot(worker, i);
    for (int64_t row = 0, at = 0; row < tile->rows; row++, at += tile->columns) {
        const int64_t first = (place.start + row * place.row_stride) * dtype_size(step->type);
        sample_row(step, worker->run->addresses[step->buffer] + first, place.column_stride, y + at, x + at, out + at,
                   tile->columns);
    }
    return step->rounds ? convert(worker, i, out, step->type, step->type, tile->rows * tile->columns) : out;
}

static const void *apply(const Worker *worker, int i, const void *const *in, const Tile *tile)
{
    const Steps *steps = worker->steps;
    const Step *step = &steps->items[i], *last = &steps->items[steps->count - 1];
    const DType from = steps->items[step->in[step->in_count - 1]].type;
    const int64_t count = tile->rows * tile->columns;
    if (steps->shortcuts[i].kind != NO_SHORTCUT) {
        shortcut_apply(&steps->shortcuts[i], slot(worker, i), in, count);
        return slot(worker, i);
    }
    if (scalar_changes_type(step->op)) {
        const bool is_free = !step->rounds && held_type(from) == KILN_F32 && held_type(step->type) == KILN_F32 &&
                             step->op != SCALAR_BIT_CAST;
        return is_free ? in[0]
                       : convert(worker, i, in[0], from, step->op == SCALAR_BIT_CAST ? from : step->type, count);
    }
    void *out = slot(worker, i);
    if (last->in[0] == i && last->type == KILN_F32 && last->per_row == step->per_row) {
        const TilePlace place = place_of(steps, steps->count - 1, tile);
        out = place.is_dense ? (float *)worker->run->addresses[last->buffer] + place.start : out;
    }
    if (step->op == SCALAR_CHECK_INDEX)
        block_check_indices(out, in, count, (IndexFault *)worker->run->addresses[step->buffer]);
    else if (held_type(from) == KILN_F32 ? !vector_apply(step->op, out, in, count)
                                         : !vector_apply_integers(step->op, from, out, in, count))
        block_apply(step->op, from, out, in, count);
    return step->rounds ? convert(worker, i, out, step->type, step->type, count) : out;
}

/* A value that is one for each row has been broadcast over the tile, in its second slot. */
static const void *operand(const Worker *worker, const Step *reader, int which)
{
    const int i = reader->in[which];
    const Step *step = &worker->steps->items[i];
    const bool is_broadcast =
        step->per_row && step->kind != STEP_NUMBER && (!reader->per_row || reader->kind == STEP_REDUCE);
    return is_broadcast ? slot(worker, worker->steps->count + i) : worker->values[i];
}

static void run_step(const Worker *worker, int i, const Tile *tile)
{
    const Step *step = &worker->steps->items[i];
    const void *in[3] = {0};
    for (int j = 0; j < step->in_count; j++)
        in[j] = operand(worker, step, j);
    switch (step->kind) {
    case STEP_LOAD:
        worker->values[i] = load(worker, i, worker->run->addresses[step->buffer], step->type, tile);
        break;
    case STEP_RESULT:
        worker->values[i] = load(worker, i, worker->results, steps_result_type(step->type), tile);
        if (step->rounds)
            worker->values[i] =
                convert(worker, i, worker->values[i], step->type, step->type, tile->rows * tile->columns);
        break;
    case STEP_GATHER:
        if (step_samples(step))
            worker->values[i] = sample(worker, i, tile, in[0], in[1]);
        else
            gather(worker, i, tile, in[0]);
        break;

    case STEP_SCALAR:
        worker->values[i] = apply(worker, i, in, tile);
        break;
    case STEP_STORE:
        store(worker, i, tile, in);
        break;
    default:
        break;
    }
}

/* ---- Rows with reductions ---- */

static void broadcast(const Worker *worker, int i, const Tile *tile)
{
    const Steps *steps = worker->steps;
    const int size = dtype_size(held_type(steps->items[i].type));
    const bool is_across = steps->column_axis < steps->kept_rank;
    const char *from = worker->values[i];
    char *to = slot(worker, steps->count + i);
    for (int64_t row = 0; row < tile->rows; row++, to += tile->columns * size) {
        if (!is_across && size == sizeof(float))
            vector_fill((float *)to, ((const float *)from)[row], tile->columns);
        else
            block_collect(to, is_across ? from : from + row * size, is_across, tile->columns, size);
    }
}

static void accumulate(const Worker *worker, const Step *step, const Tile *tile, Scalar *totals)
{
    const bool is_across = worker->steps->column_axis < worker->steps->kept_rank;
    const void *values = operand(worker, step, 0);
    for (int64_t row = 0; row < tile->rows; row++) {
        const float *floats = (const float *)values + row * tile->columns;
        if (held_type(step->type) != KILN_F32) {
            for (int64_t column = 0; column < tile->columns; column++) {
                Scalar *total = &totals[is_across ? column : row];
                *total = scalar_combine(step->op, step->type, *total,
                                        ((const Scalar *)values)[row * tile->columns + column]);
            }
        } else if (is_across) {
            vector_accumulate(step->op, &totals->real, floats, tile->columns);
        } else {
            totals[row].real = vector_reduce(step->op, totals[row].real, floats, tile->columns);
        }
    }
}

/* Moves to the next tile along the axes from `first` up to `end`, and returns false after the last. */
static bool advance(const Steps *steps, Tile *tile, int first, int end)
{
    for (int axis = end - 1; axis >= first; axis--) {
        tile->index[axis] += axis == steps->column_axis ? steps->columns : axis == steps->row_axis ? steps->rows : 1;
        if (tile->index[axis] < steps->space.dims[axis])
            return true;
        tile->index[axis] = 0;
    }
    return false;
}

static void fit(const Steps *steps, Tile *tile, int end)
{
    const int row = steps->row_axis, column = steps->column_axis;
    tile->rows = row < end ? min_i64(steps->rows, steps->space.dims[row] - tile->index[row]) : 1;
    tile->columns = column < end ? min_i64(steps->columns, steps->space.dims[column] - tile->index[column]) : 1;
}

/* Walks the reduced axes for one reduction or for the stores, computing again whatever leads to it. */
static void sweep(const Worker *worker, int last, const Tile *rows)
{
    const Steps *steps = worker->steps;
    const Step *goal = &steps->items[last];
    const int64_t count = rows->rows * rows->columns;
    Scalar *totals = (Scalar *)spare_slot(worker, 1);
    if (goal->kind == STEP_REDUCE)
        for (int64_t i = 0; i < count; i++)
            totals[i] = scalar_identity(goal->op, goal->type);
    Tile tile = *rows;
    do {
        fit(steps, &tile, (int)steps->space.rank);
        for (int i = 0; i < last; i++)
            if (steps->sweeps[last][i] && steps->items[i].kind != STEP_NUMBER)
                (steps->items[i].per_row ? broadcast : run_step)(worker, i, &tile);
        if (goal->kind == STEP_REDUCE)
            accumulate(worker, goal, &tile, totals);
        else
            run_step(worker, last, &tile);
    } while (advance(steps, &tile, steps->kept_rank, (int)steps->space.rank));
    if (goal->kind != STEP_REDUCE)
        return;
    dtype_convert(slot(worker, last), held_type(goal->type), totals, scalar_type(goal->type), count, false);
    if (goal->rounds || !dtype_is_float(goal->type))
        convert(worker, last, slot(worker, last), goal->type, goal->type, count);
}

/* ---- Many tiles ---- */

static void run_tile(const Worker *worker, const Tile *tile)
{
    const Steps *steps = worker->steps;
    const bool has_rows = steps->kept_rank < steps->space.rank;
    for (int i = 0; i < steps->count; i++) {
        const Step *step = &steps->items[i];
        if (steps->sweeps[i])
            sweep(worker, i, tile);
        else if (step->kind != STEP_NUMBER && (step->per_row || !has_rows))
            run_step(worker, i, tile);
    }
}

static Worker start_worker(const Steps *steps, const Run *run, const void *results)
{
    char *room = thread_scratch(run) + run->thread_bytes - steps_thread_bytes(steps);
    Worker worker = {steps, run, results, .slots = room};
    worker.values = (const void **)spare_slot(&worker, 2);
    worker.repeats = memset(worker.values + steps->count, 0, steps->count * sizeof(Repeat));
    const int64_t points = steps->rows * steps->columns;
    for (int i = 0; i < steps->count; i++) {
        const Step *step = &steps->items[i];
        worker.values[i] = slot(&worker, i);
        if (step->kind == STEP_NUMBER && held_type(step->type) == KILN_F32)
            vector_fill((float *)slot(&worker, i), (float)step->number.real, points);
        else if (step->kind == STEP_NUMBER)
            block_collect(slot(&worker, i), &step->number, 0, points, sizeof(Scalar));
    }
    return worker;
}

static void run_part(const Steps *steps, const Run *run, const void *results)
{
    Shape tiles = steps->space;
    tiles.dims[steps->row_axis] = ceil_div(tiles.dims[steps->row_axis], steps->rows);
    tiles.dims[steps->column_axis] = ceil_div(tiles.dims[steps->column_axis], steps->columns);
    const int64_t count = shape_span(&tiles, 0, steps->kept_rank);
#pragma omp parallel if (with_threads(count > 1 && shape_count(&steps->space) > WORTH_THREADS))
    {
        const Worker worker = start_worker(steps, run, results);
        const int64_t share = ceil_div(count, omp_get_num_threads()), first = share * omp_get_thread_num();
        Tile tile = {0};
        for (int64_t axis = steps->kept_rank - 1, rest = first; axis >= 0; rest /= tiles.dims[axis--])
            tile.index[axis] = rest % tiles.dims[axis] *
                               (axis == steps->column_axis ? steps->columns
                                : axis == steps->row_axis  ? steps->rows
                                                           : 1);
        for (int64_t i = first; i < min_i64(count, first + share); i++, advance(steps, &tile, 0, steps->kept_rank)) {
            fit(steps, &tile, steps->kept_rank);
            run_tile(&worker, &tile);
        }
    }
}

void steps_run(const Steps *steps, const Run *run, const void *results)
{
    for (const Steps *part = steps; part; part = part->next)
        run_part(part, run, results);
}

void steps_run_range(const Steps *steps, const Run *run, const void *results, int64_t first, int64_t end)
{
    const Worker worker = start_worker(steps, run, (const float *)results - first);
    for (Tile tile; first < end; first += tile.rows * tile.columns) {
        for (int64_t axis = steps->space.rank - 1, rest = first; axis >= 0; rest /= steps->space.dims[axis--])
            tile.index[axis] = rest % steps->space.dims[axis];
        fit(steps, &tile, steps->kept_rank);
        tile.columns = min_i64(tile.columns, end - first);
        tile.rows =
            tile.columns < steps->space.dims[steps->column_axis] ? 1 : min_i64(tile.rows, (end - first) / tile.columns);
        run_tile(&worker, &tile);
    }
}
