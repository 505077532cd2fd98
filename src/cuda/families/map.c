/* Steps alone, at each point. */
#include <stdlib.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/steps.h"

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_MAP;
}

/* What a thread's neighbours do not share of a sector is wasted. */
static double cache_bytes_a_point(const Kernel *kernel)
{
    enum { SECTOR = 32 };
    const int last = (int)kernel->space.rank - 1;
    double bytes = 0;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step_touches_memory(step))
            bytes += (double)min_i64(SECTOR, llabs(step->access.strides[last]) * dtype_size(step->type));
    return bytes;
}

/* A tactic is the length of a thread's run. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const double points = (double)shape_count(&kernel->space);
    const double memory =
        overlapped(memory_microseconds(problem), cache_microseconds(problem, points * cache_bytes_a_point(kernel)));
    for (int run = longest_aligned_run(kernel); run; run /= 2) {
        const double work = issue_microseconds(problem, points / run,
                                               150 + 10.0 * (double)kernel->space.rank + run * kernel->steps.count);
        add_tactic(tactics, run, LAUNCH_MICROSECONDS + overlapped(work, memory), "runs of %d", run);
    }
}

/* One element to a thread leaves too few loads in flight. So a run goes down a few rows, as one more axis. */
static int run_down_rows(Draft *draft)
{
    enum { ROWS = 4, MANY_POINTS = 1 << 19 };
    const int rank = (int)draft->kernel->space.rank;
    if (rank < 2 || rank == MAX_RANK || from_last(&draft->kernel->space, 1) % ROWS ||
        shape_count(&draft->kernel->space) < MANY_POINTS)
        return 1;
    Kernel *kernel = arena_copy(draft->arena, draft->kernel, sizeof *kernel);
    kernel->steps.items = arena_copy(draft->arena, kernel->steps.items, kernel->steps.count * sizeof(Step));
    kernel->space.dims[rank - 2] /= ROWS;
    kernel->space.dims[kernel->space.rank++] = ROWS;
    for (Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        step->access.strides[rank] = step->access.strides[rank - 2];
        step->access.strides[rank - 2] *= ROWS;
    }
    draft->kernel = kernel;
    return ROWS;
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const int run = tactic->setting > 1 ? tactic->setting : run_down_rows(draft);
    const Kernel *kernel = draft->kernel;
    StepWriter writer = step_writer(draft, run);
    const int64_t runs = shape_count(&writer.axes.shape);
    draft->template = "map.cu";
    define(draft, "THREADS", draft->threads = 256);
    draft->blocks = ceil_div(runs, draft->threads);
    add_index(draft, "runs", runs);
    add_mirror(draft, draft->blocks);
    EMIT(draft, "DEVICE void at_run(const Arguments &args, Index run)\n{\n");
    emit_indices(draft, &writer.axes, 0, (int)kernel->space.rank, "run");
    for (int i = 0; i < kernel->steps.count; i++)
        emit_step(&writer, i);
    EMIT(draft, "}\n");
}

const Family map_family = {"map", applies, .offer = offer, .write = write_kernel};
