/* Fusion gives an epilogue the maps that only one value escapes from, in the product's own order. Here it also takes
 * those that read a value which others read too, such as the activation of a residual, or that read it in another
 * order. */
#include "plan/epilogues.h"

#include <string.h>

#include "plan/groups.h"
#include "plan/siblings.h"

/* Each takes registers from the sums. */
enum { MOST_STORES = 3, MOST_FETCHED_BYTES = 4, MOST_STEPS = 64 };

/* The elements that an access covers, from the widest stride to the narrowest. */
typedef struct Extent {
    Shape shape;
    Access access;
    int axes[MAX_RANK]; /* of the space, for each of the shape's */
} Extent;

static Extent extent_of(const Shape *space, const Access *access)
{
    Extent extent = {.access.offset = access->offset};
    for (int axis = 0; axis < space->rank; axis++) {
        if (space->dims[axis] == 1)
            continue;
        int at = (int)extent.shape.rank++;
        for (; at > 0 && access->strides[extent.axes[at - 1]] < access->strides[axis]; at--)
            extent.axes[at] = extent.axes[at - 1];
        extent.axes[at] = axis;
    }
    for (int at = 0; at < extent.shape.rank; at++) {
        extent.shape.dims[at] = space->dims[extent.axes[at]];
        extent.access.strides[at] = access->strides[extent.axes[at]];
    }
    return extent;
}

static bool cover_the_same(Extent a, Extent b)
{
    access_coalesce(&a.shape, (Access *[]){&a.access}, 1);
    access_coalesce(&b.shape, (Access *[]){&b.access}, 1);
    return a.shape.rank && shape_equal(&a.shape, &b.shape) && access_equal(&a.access, &b.access);
}

/* The store of a kernel that writes just what a map's load reads; or -1. */
static int store_read_by(const Kernel *producer, const Kernel *map, const Step *load)
{
    for (int i = 0; i < producer->steps.count; i++) {
        const Step *store = &producer->steps.items[i];
        if (store->kind == STEP_STORE && store->buffer == load->buffer &&
            cover_the_same(extent_of(&producer->space, &store->access), extent_of(&map->space, &load->access)))
            return i;
    }
    return -1;
}

/* Numbers the points of a space in the order in which they lie in memory. */
static Access numbering(const Shape *space, const Access *access)
{
    const Extent extent = extent_of(space, access);
    const Access dense = access_dense(&extent.shape);
    Access numbers = {0};
    for (int at = 0; at < extent.shape.rank; at++)
        numbers.strides[extent.axes[at]] = dense.strides[at];
    return numbers;
}

/* Splits the rows of a matrix product wherever one of the map's axes begins inside one of them. */
static void split_rows(Kernel *product, int store, const Extent *read)
{
    const Access numbers = numbering(&product->space, &product->steps.items[store].access);
    const int first_row = (int)product->operands[1].shape.rank - 2;
    if (product->space.rank + read->shape.rank > MAX_RANK)
        return;
    Shape split = {0};
    for (int axis = 0; axis < product->space.rank; axis++) {
        const int64_t stride = numbers.strides[axis];
        const bool is_row = axis >= first_row && axis < product->space.rank - 1 && stride;
        int64_t rest = product->space.dims[axis];
        for (int at = 1; at < read->shape.rank; at++) {
            const int64_t boundary = shape_span(&read->shape, at, read->shape.rank);
            if (!is_row || boundary <= stride || boundary >= stride * rest || boundary % stride ||
                stride * rest % boundary)
                continue;
            split.dims[split.rank++] = stride * rest / boundary;
            rest = boundary / stride;
        }
        split.dims[split.rank++] = rest;
    }
    const Access dense = access_dense(&split);
    for (Step *step = product->steps.items; step < product->steps.items + product->steps.count; step++)
        access_compose(&split, &dense, &product->space, &step->access, &step->access);
    product->space = split;
    match_rows(product);
}

/* A thread stores a run of columns. Those may lie apart only if the rows of a warp fill whole sectors instead. */
static bool suits_an_epilogue(const Kernel *kernel, const Step *step)
{
    const int last = (int)kernel->space.rank - 1;
    if (step->access.strides[last] == 0 || step->access.strides[last] == 1)
        return true;
    int row = last - 1;
    while (row > 0 && kernel->space.dims[row] == 1)
        row--;
    return step->kind == STEP_STORE && dtype_size(step->type) >= 4 && step->access.strides[row] == 1;
}

/* The step that has a stored value as memory would give it back. */
static int value_as_stored(Arena *arena, Kernel *kernel, int store)
{
    const int value = kernel->steps.items[store].in[0];
    const Step *step = &kernel->steps.items[value];
    if (!dtype_is_float(step->type) || dtype_size(step->type) > 2 || step->rounds)
        return value;
    const Step rounding = {STEP_SCALAR, step->type, SCALAR_CAST, {value}, 1, .rounds = true};
    PUSH(arena, kernel->steps, rounding);
    return kernel->steps.count - 1;
}

static bool append_map(Arena *arena, Kernel *kernel, int store, const Kernel *map, const Step *load)
{
    const Extent read = extent_of(&map->space, &load->access);
    if (kernel->kind == KERNEL_MATMUL)
        split_rows(kernel, store, &read);
    const Access numbers = numbering(&kernel->space, &kernel->steps.items[store].access);
    int *moved = NEW_ARRAY(arena, int, map->steps.count);
    for (int i = 0; i < map->steps.count; i++) {
        Step step = map->steps.items[i];
        if (&map->steps.items[i] == load) {
            moved[i] = value_as_stored(arena, kernel, store);
            continue;
        }
        Access sorted = {step.access.offset};
        for (int at = 0; at < read.shape.rank; at++)
            sorted.strides[at] = step.access.strides[read.axes[at]];
        if (!access_compose(&kernel->space, &numbers, &read.shape, &sorted, &step.access) ||
            !suits_an_epilogue(kernel, &step))
            return false;
        for (int j = 0; j < step.in_count; j++)
            step.in[j] = moved[step.in[j]];
        moved[i] = kernel->steps.count;
        PUSH(arena, kernel->steps, step);
    }
    return true;
}

static void remove_step(Kernel *kernel, int number)
{
    Step *steps = kernel->steps.items;
    memmove(steps + number, steps + number + 1, (--kernel->steps.count - number) * sizeof *steps);
    for (Step *step = steps + number; step < steps + kernel->steps.count; step++)
        for (int i = 0; i < step->in_count; i++)
            step->in[i] -= step->in[i] > number;
}

static int fetched_bytes(const Kernel *kernel)
{
    int bytes = 0;
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++)
        if (step->kind == STEP_LOAD && !step_is_column_vector(kernel, step))
            bytes += dtype_size(step->type);
    return bytes;
}

static bool is_light_enough(const Kernel *kernel, const Kernel *before)
{
    return kernel_count_steps(kernel, STEP_STORE) <= MOST_STORES && kernel->steps.count <= MOST_STEPS &&
           fetched_bytes(kernel) <= max_i64(MOST_FETCHED_BYTES, fetched_bytes(before));
}

/* ---- Going through the plan ---- */

typedef struct Extender {
    Arena *arena, *scratch;
    Plan *plan;
    int *reads;       /* by buffer: how many steps and operands read it */
    int *last_writer; /* by buffer: one more than the number of a kernel so far, or 0 */
} Extender;

/* An epilogue also runs on the padding of its tiles, where an index would be a false fault. State is written in order.
 */
static bool can_move(const Plan *plan, const Kernel *map)
{
    bool can = map->kind == KERNEL_MAP;
    for (const Step *step = map->steps.items; step < map->steps.items + map->steps.count; step++) {
        can &= step->kind != STEP_GATHER && !(step->kind == STEP_SCALAR && step->op == SCALAR_CHECK_INDEX);
        can &= step->kind != STEP_STORE || plan->buffers.items[step->buffer].kind != BUFFER_INPUT;
    }
    return can;
}

/* The load whose buffer is written last. Null if there is none, or if that kernel also writes what another reads. */
static const Step *latest_load(const Extender *extender, const Kernel *map)
{
    const Step *latest = NULL;
    int writer = 0;
    for (const Step *step = map->steps.items; step <= kernel_store(map); step++) {
        if (step->kind != STEP_LOAD || extender->last_writer[step->buffer] < writer)
            continue;
        latest = extender->last_writer[step->buffer] > writer ? step : NULL;
        writer = extender->last_writer[step->buffer];
    }
    return latest;
}

static void note_writes(Extender *extender, const Kernel *kernel, int number)
{
    const BufferNumbers targets = kernel_targets(extender->scratch, kernel);
    for (int i = 0; i < targets.count; i++)
        extender->last_writer[targets.items[i]] = (int)max_i64(extender->last_writer[targets.items[i]], number + 1);
}

static bool move_into_producer(Extender *extender, const Kernel *map)
{
    const Step *load = can_move(extender->plan, map) ? latest_load(extender, map) : NULL;
    if (!load)
        return false;
    const int number = extender->last_writer[load->buffer] - 1;
    Kernel *producer = &extender->plan->kernels.items[number], longer = *producer;
    const bool has_epilogue = (producer->kind == KERNEL_MATMUL || producer->kind == KERNEL_CONV) &&
                              !producer->parts.count && !kernel_has_pairs(producer);
    const int store = has_epilogue ? store_read_by(producer, map, load) : -1;
    if (store < 0)
        return false;
    longer.steps.items = arena_copy(extender->arena, producer->steps.items, producer->steps.count * sizeof(Step));
    longer.steps.capacity = longer.steps.count;
    if (!append_map(extender->arena, &longer, store, map, load))
        return false;
    if (extender->reads[load->buffer] == 1 && extender->plan->buffers.items[load->buffer].kind == BUFFER_WORKSPACE)
        remove_step(&longer, store);
    if (!is_light_enough(&longer, producer))
        return false;
    extender->reads[load->buffer]--;
    append_nodes(extender->arena, &longer.nodes, &map->nodes);
    *producer = longer;
    note_writes(extender, map, number);
    return true;
}

void extend_epilogues(Arena *arena, Arena *scratch, Plan *plan)
{
    Extender extender = {arena, scratch, plan, NEW_ARRAY(scratch, int, plan->buffers.count),
                         NEW_ARRAY(scratch, int, plan->buffers.count)};
    Kernel *kernels = plan->kernels.items;
    const int count = plan->kernels.count;
    for (const Kernel *kernel = kernels; kernel < kernels + count; kernel++) {
        for (int i = 0; i < kernel->operand_count; i++)
            extender.reads[kernel->operands[i].buffer]++;
        for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
            if (step->kind == STEP_LOAD || step->kind == STEP_GATHER)
                extender.reads[step->buffer]++;
    }
    plan->kernels.count = 0;
    for (int i = 0; i < count; i++) {
        if (move_into_producer(&extender, &kernels[i]))
            continue;
        note_writes(&extender, &kernels[i], plan->kernels.count);
        kernels[plan->kernels.count++] = kernels[i];
    }
}
