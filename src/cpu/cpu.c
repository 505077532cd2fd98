#include "cpu/cpu.h"

#include <omp.h>
#include <string.h>

#include "base/resources.h"
#include "cpu/crowding.h"
#include "cpu/families/onednn.h"
#include "cpu/steps.h"
#include "cpu/weight_sums.h"
#include "primitives/evaluate.h"

#define FAMILY(name) extern const Family cpu_##name##_family;
#include "cpu/families/list.h"
#undef FAMILY

static const Family *const FAMILIES[] = {
#define FAMILY(name) &cpu_##name##_family,
#include "cpu/families/list.h"
    NULL};

struct Device {
    int threads;
    const char *description;
    Sharing sharing;
    struct OneDnn *onednn;
    Selector selector;
};

struct Queue {
    Arena *arena, *scratch_arena;
    char *scratch;
    size_t scratch_bytes;
    VEC(double) marks;
};

struct Executable {
    const Plan *plan;
    int threads;
    Task *tasks;
    char **addresses; /* by buffer */
    size_t scratch_bytes, thread_bytes;
};

/* ---- The device ---- */

static Status open_device(Arena *arena, const DeviceOptions *options, Device **opened, Error *err)
{
    (void)err;
    const int threads = options->threads ? options->threads : omp_get_max_threads();
    *opened = NEW(arena, Device);
    **opened = (Device){threads,
                        arena_format(arena, "cpu (%d thread%s)", threads, threads == 1 ? "" : "s"),
                        {PTHREAD_MUTEX_INITIALIZER},
                        onednn_open(arena),
                        {arena,
                         FAMILIES,
                         {"cpu", "cpu", threads, .widens_fp16 = true},
                         arena_copy(arena, &options->route, sizeof(Route))}};
    (*opened)->selector.known = known_create(arena);
    return KILN_OK;
}

static const char *describe(const Device *device)
{
    return device->description;
}

static const char *target(const Device *device)
{
    (void)device;
    return "cpu";
}

static Selector *selector(Device *device)
{
    return &device->selector;
}

static uint64_t identify(Arena *arena, const Device *device, const Plan *plan)
{
    (void)arena, (void)device;
    uint64_t hash = 0;
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        hash = hash_bytes(kernel->tactic->family->name, strlen(kernel->tactic->family->name), hash);
    return hash;
}

static Status allocate(Arena *arena, Device *device, size_t bytes, void **address, Error *err)
{
    (void)device, (void)err;
    char *memory = arena_alloc(arena, bytes + BUFFER_ALIGNMENT, 1);
    *address = memory + -(uintptr_t)memory % BUFFER_ALIGNMENT;
    return KILN_OK;
}

/* ---- Preparing ---- */

static void prepare_task(Arena *arena, Device *device, const Plan *plan, const Kernel *kernel, Task *task)
{
    Draft draft = {arena, plan, &device->sharing, device->onednn, device->threads, task};
    *task = (Task){kernel};
    kernel->tactic->family->write(&draft, kernel->tactic);
    if (!task->run) { /* oneDNN has no code for it */
        *task = (Task){kernel};
        cpu_plain_product_family.write(&draft, NULL);
    }
    if (!task->steps && kernel->steps.count)
        task->steps = steps_prepare(arena, task->kernel);
    task->thread_bytes =
        round_up((int64_t)task->thread_bytes, BUFFER_ALIGNMENT) + (task->steps ? steps_thread_bytes(task->steps) : 0);
}

/* A gather copies bytes, so it can read a table where it lies in the model's file, aligned or not. */
typedef enum Need { NOT_NEEDED, NEEDED_ANYHOW, NEEDED_ALIGNED } Need;

static const Need *find_needs(Arena *arena, const Executable *executable)
{
    const Plan *plan = executable->plan;
    Need *needs = NEW_ARRAY(arena, Need, plan->buffers.count);
    for (const Task *task = executable->tasks; task < executable->tasks + plan->kernels.count; task++) {
        const Kernel *kernel = task->kernel;
        for (int i = 0; i < kernel->operand_count; i++)
            if (i != 1 || !task->packs_weights)
                needs[kernel->operands[i].buffer] = NEEDED_ALIGNED;
        for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
            if (step_touches_memory(step) && needs[step->buffer] != NEEDED_ALIGNED)
                needs[step->buffer] = step->kind == STEP_GATHER && !step_samples(step) ? NEEDED_ANYHOW : NEEDED_ALIGNED;
    }
    return needs;
}

static char *place_constant(Arena *holder, Device *device, const Prim *constant, Need need)
{
    const Tensor *own = constant->value;
    if (own && own->is_mapped && (need == NEEDED_ANYHOW || (uintptr_t)own->data % dtype_size(own->type) == 0))
        return own->data;
    Shared *shared = share(holder, &device->sharing, constant->fingerprint);
    Arena *scratch = begin_filling(holder, shared);
    if (scratch) {
        /* A copy, since the value may be memory of this plan, which others can outlive. */
        const Tensor value = own ? *own : constant_evaluate(scratch, constant);
        shared->contents = arena_copy(shared->arena, value.data, tensor_bytes(&value));
        tensor_drop_pages(&value);
        arena_destroy(scratch);
    }
    return shared->contents;
}

typedef struct ThreadSettings {
    int count, is_dynamic;
} ThreadSettings;

static void restore_threads(void *saved)
{
    const ThreadSettings *settings = saved;
    omp_set_num_threads(settings->count);
    omp_set_dynamic(settings->is_dynamic);
}

/* oneDNN asks for as many threads as a kernel was prepared for, and only a dynamic team may be smaller. The blocks of
 * work stay as they were prepared, so the results keep their bits. */
static void use_threads(int threads, int prepared_for)
{
    threads = has_lost_threads() ? 1 : threads;
    omp_set_num_threads(threads);
    omp_set_dynamic(threads < prepared_for);
    with_threads(true);
}

/* oneDNN takes its number of threads from OpenMP's settings for the calling thread, which are the caller's to keep. */
static Arena *borrow_threads(Arena *parent, int threads, int prepared_for)
{
    Arena *loan = arena_create(parent);
    const ThreadSettings saved = {omp_get_max_threads(), omp_get_dynamic()};
    arena_own(loan, restore_threads, arena_copy(loan, &saved, sizeof saved));
    use_threads(threads, prepared_for);
    require_spare_memory();
    return loan;
}

static Status prepare(Arena *arena, Device *device, const Plan *plan, Executable **prepared, Error *err)
{
    (void)err;
    Arena *loan = borrow_threads(arena, crowding_begin_run(device->threads), device->threads);
    Executable *executable = *prepared = NEW(arena, Executable);
    *executable = (Executable){plan, device->threads, NEW_ARRAY(arena, Task, plan->kernels.count),
                               NEW_ARRAY(arena, char *, plan->buffers.count)};
    for (int i = 0; i < plan->kernels.count; i++) {
        Task *task = &executable->tasks[i];
        prepare_task(arena, device, plan, &plan->kernels.items[i], task);
        executable->scratch_bytes =
            round_up(max_i64((int64_t)executable->scratch_bytes, (int64_t)task->scratch_bytes), BUFFER_ALIGNMENT);
        executable->thread_bytes =
            round_up(max_i64((int64_t)executable->thread_bytes, (int64_t)task->thread_bytes), BUFFER_ALIGNMENT);
        use_threads(crowding_after_kernel(device->threads), device->threads);
    }
    crowding_end_run(device->threads);
    const Need *needs = find_needs(loan, executable);
    for (int i = 0; i < plan->buffers.count; i++)
        if (plan->buffers.items[i].constant && needs[i] != NOT_NEEDED)
            executable->addresses[i] = place_constant(arena, device, plan->buffers.items[i].constant, needs[i]);
    arena_destroy(loan);
    return KILN_OK;
}

/* ---- Running. Everything is done by the time that it is queued. ---- */

static Status create_queue(Arena *arena, Device *device, Queue **queue, Error *err)
{
    (void)device, (void)err;
    *queue = NEW(arena, Queue);
    (*queue)->arena = arena;
    return KILN_OK;
}

static Status transfer(Queue *queue, void *to, const void *from, size_t bytes, Error *err)
{
    (void)queue, (void)err;
    memcpy(to, from, bytes);
    return KILN_OK;
}

static Status profile(Queue *queue, Executable *executable, const Bindings *bindings, double *milliseconds, Error *err)
{
    const Plan *plan = executable->plan;
    const size_t needed = executable->scratch_bytes + executable->threads * executable->thread_bytes;
    if (queue->scratch_bytes < needed) {
        arena_destroy(queue->scratch_arena);
        queue->scratch_arena = NULL;
        queue->scratch_bytes = 0;
        queue->scratch_arena = arena_create(queue->arena);
        queue->scratch = arena_alloc(queue->scratch_arena, needed, 1);
        queue->scratch_bytes = needed;
    }
    for (int i = 0; i < plan->buffers.count; i++)
        if (plan->buffers.items[i].kind != BUFFER_CONSTANT)
            executable->addresses[i] = bound_address(bindings, &plan->buffers.items[i]);
    int threads = crowding_begin_run(executable->threads);
    Arena *loan = borrow_threads(queue->arena, threads, executable->threads);
    Run run = {plan, executable->addresses, queue->scratch, queue->scratch + executable->scratch_bytes,
               executable->thread_bytes};
    Status status = KILN_OK;
    for (int i = 0; i < plan->kernels.count; i++) {
        const double start = milliseconds ? clock_seconds() : 0;
        run.arena = arena_create(loan);
        status = executable->tasks[i].run(&executable->tasks[i], &run, err);
        arena_destroy(run.arena);
        if (status != KILN_OK)
            break;
        if (milliseconds)
            milliseconds[i] = (clock_seconds() - start) * 1e3;
        const int next = crowding_after_kernel(executable->threads);
        if (next != threads)
            use_threads(threads = next, executable->threads);
    }
    crowding_end_run(executable->threads);
    arena_destroy(loan);
    return status;
}

static Status run(Queue *queue, Executable *executable, const Bindings *bindings, Launch launch, Error *err)
{
    (void)launch;
    return profile(queue, executable, bindings, NULL, err);
}

static Status finish(Queue *queue, Error *err)
{
    (void)queue, (void)err;
    return KILN_OK;
}

static Status mark(Queue *queue, Error *err)
{
    (void)err;
    PUSH(queue->arena, queue->marks, clock_seconds());
    return KILN_OK;
}

static Status take_marks(Queue *queue, double *milliseconds, Error *err)
{
    (void)err;
    for (int i = 0; i < queue->marks.count; i++)
        milliseconds[i] = (queue->marks.items[i] - queue->marks.items[0]) * 1e3;
    queue->marks.count = 0;
    return KILN_OK;
}

const Backend cpu_backend = {
    .name = "cpu",
    .is_host = true,
    .alignment = 16,
    .open = open_device,
    .describe = describe,
    .target = target,
    .selector = selector,
    .identify = identify,
    .prepare = prepare,
    .allocate = allocate,
    .allocate_staging = allocate,
    .create_queue = create_queue,
    .upload = transfer,
    .download = transfer,
    .copy = transfer,
    .run = run,
    .finish = finish,
    .mark = mark,
    .take_marks = take_marks,
    .profile = profile,
};
