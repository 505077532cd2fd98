#include "cpu/cpu.h"

#include <omp.h>
#include <string.h>

#include "base/resources.h"
#include "cpu/crowding.h"
#include "cpu/integers.h"
#include "cpu/steps.h"
#include "primitives/blocks.h"
#include "primitives/evaluate.h"
#include "primitives/routines.h"

struct Device {
    int threads;
    const char *description;
    Sharing sharing;
    struct Library *library;
    const Route *route;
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
                        {arena_create(arena)},
                        library_open(arena),
                        arena_copy(arena, &options->route, sizeof(Route))};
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

static uint64_t identify(Arena *arena, const Device *device, const Plan *plan)
{
    (void)arena;
    bool has_groups = false;
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        has_groups |= kernel->kind == KERNEL_CONV && kernel->attr.conv.groups > 1;
    return has_groups && route_is(device->route, KNOB_DEPTHWISE, "own");
}

static Status allocate(Arena *arena, Device *device, size_t bytes, void **address, Error *err)
{
    (void)device, (void)err;
    char *memory = arena_alloc(arena, bytes + BUFFER_ALIGNMENT, 1);
    *address = memory + -(uintptr_t)memory % BUFFER_ALIGNMENT;
    return KILN_OK;
}

/* ---- Kernels that the plain routines serve: exact products, and those without steps ---- */

static Status run_routine(const Task *task, const Run *run, Error *err)
{
    (void)err;
    static Routine *const routines[] = {
        [KERNEL_MATMUL] = routine_matmul,   [KERNEL_CONV] = routine_conv,       [KERNEL_SCAN] = routine_scan,
        [KERNEL_SCATTER] = routine_scatter, [KERNEL_ARGSORT] = routine_argsort, [KERNEL_SUPPRESS] = routine_suppress};
    const Kernel *kernel = task->kernel;
    Tensor in[MAX_OPERANDS], out = {kernel->result.type, kernel->space, run->addresses[kernel->result.buffer]};
    for (int i = 0; i < kernel->operand_count; i++) {
        const Operand *operand = &kernel->operands[i];
        const Access dense = access_dense(&operand->shape);
        in[i] = tensor_create(run->arena, operand->type, &operand->shape);
        copy_strided(in[i].data, &dense, run->addresses[operand->buffer], &operand->access, &operand->shape,
                     dtype_size(operand->type));
    }
    if (task->steps)
        out = tensor_create(run->arena, kernel_result(kernel)->type, &kernel->space);
    routines[kernel->kind](run->arena, &kernel->attr, in, &out);
    if (task->steps)
        steps_run(task->steps, run, tensor_convert(run->arena, &out, held_type(out.type)).data);
    return KILN_OK;
}

static Status run_steps(const Task *task, const Run *run, Error *err)
{
    (void)err;
    steps_run(task->steps, run, NULL);
    return KILN_OK;
}

/* ---- Preparing ---- */

static Task plain_task(Arena *arena, const Kernel *kernel)
{
    return (Task){kernel, kernel->operand_count ? run_routine : run_steps,
                  kernel->steps.count ? steps_prepare(arena, kernel) : NULL};
}

static bool prepare_in_floats(const Preparation *with, Task *task)
{
    return (route_is(with->route, KNOB_DEPTHWISE, "own") && prepare_depthwise(with, task)) ||
           prepare_convolution(with, task) || prepare_matmul(with, task) || prepare_attention(with, task);
}

static void prepare_task(const Preparation *with, const Kernel *kernel, Task *task)
{
    if (kernel->kind == KERNEL_CUSTOM) {
        *task = (Task){kernel, run_custom};
        return;
    }
    const Kernel *in_floats = with_float_sums(with->arena, with->plan, kernel);
    *task = plain_task(with->arena, in_floats ? in_floats : kernel);
    if (in_floats && !prepare_in_floats(with, task))
        *task = plain_task(with->arena, kernel);
    else if (task->steps && kernel->operand_count && held_type(kernel->operands[0].type) == KILN_F32)
        prepare_in_floats(with, task);
    if (task->run == run_routine)
        prepare_integers(task);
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
                needs[step->buffer] = step->kind == STEP_GATHER ? NEEDED_ANYHOW : NEEDED_ALIGNED;
    }
    return needs;
}

static char *place_constant(Arena *holder, Device *device, const Prim *constant, Need need)
{
    const Tensor *own = constant->value;
    if (own && own->is_mapped && (need == NEEDED_ANYHOW || (uintptr_t)own->data % dtype_size(own->type) == 0))
        return own->data;
    Shared *shared = share(holder, &device->sharing, constant->fingerprint);
    if (!shared->contents) {
        /* A copy, since the value may be memory of this plan, which others can outlive. */
        Arena *scratch = arena_create(holder);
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
        prepare_task(&(Preparation){arena, plan, &device->sharing, device->library, device->route, device->threads},
                     &plan->kernels.items[i], task);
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
    for (int i = 0; status == KILN_OK && i < plan->kernels.count; i++) {
        const double start = milliseconds ? clock_seconds() : 0;
        run.arena = arena_create(loan);
        status = executable->tasks[i].run(&executable->tasks[i], &run, err);
        arena_destroy(run.arena);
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
