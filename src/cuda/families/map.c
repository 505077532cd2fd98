/* Steps alone, at each point. */
#include <stdlib.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/steps.h"

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_MAP;
}

/* What a thread's neighbours do not share of a cache line is wasted. */
static double cache_bytes_a_point(const Kernel *kernel)
{
    enum { LINE = 128 };
    const int last = (int)kernel->space.rank - 1;
    double bytes = 0;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step_touches_memory(step))
            bytes += (double)min_i64(LINE, llabs(step->access.strides[last]) * dtype_size(step->type));
    return bytes;
}

static double estimate(const Problem *problem, Arena *arena, int longest)
{
    double cache_bytes = 0, runs = 0, instructions = 0;
    for (int i = 0; i < kernel_part_count(problem->kernel); i++) {
        const Kernel *part = kernel_part(arena, problem->kernel, i);
        const int run = (int)min_i64(longest, longest_aligned_run(part));
        const double points = (double)shape_count(&part->space);
        cache_bytes += points * cache_bytes_a_point(part);
        runs += points / run;
        instructions += points / run * (150 + 10.0 * (double)part->space.rank + run * part->steps.count);
    }
    const double memory = overlapped(memory_microseconds(problem), cache_microseconds(problem, cache_bytes));
    return LAUNCH_MICROSECONDS + overlapped(issue_microseconds(problem, runs, instructions / runs), memory);
}

/* A tactic is the length of a thread's run, in the parts that are aligned for it. */
static void offer(const Problem *problem, Tactics *tactics)
{
    int longest = 1;
    for (int i = 0; i < kernel_part_count(problem->kernel); i++)
        longest = (int)max_i64(longest, longest_aligned_run(kernel_part(tactics->arena, problem->kernel, i)));
    for (int run = longest; run; run /= 2)
        add_tactic(tactics, run, estimate(problem, tactics->arena, run), "runs of %d", run)->is_general = run == 1;
}

/* One element to a thread leaves too few loads in flight. So a run goes down a few rows, as one more axis. */
static int run_down_rows(Draft *draft)
{
    enum { ROWS = 4, MANY_POINTS = 1 << 19 };
    const int rank = (int)draft->kernel->space.rank;
    if (rank < 2 || rank == MAX_RANK || from_last(&draft->kernel->space, 1) % ROWS ||
        shape_count(&draft->kernel->space) < MANY_POINTS)
        return 1;
    draft->kernel = with_runs_along(draft->arena, draft->kernel, rank - 2, ROWS);
    return ROWS;
}

/* Returns how many runs it has. The stores come last, since the compiler moves no load ahead of one. */
static int64_t write_part(Draft *draft, int number, int longest)
{
    const Kernel *whole = draft->kernel;
    draft->kernel = kernel_part(draft->arena, whole, number);
    const int aligned = (int)min_i64(longest, longest_aligned_run(draft->kernel));
    const int run = aligned > 1 ? aligned : run_down_rows(draft);
    const Kernel *part = draft->kernel;
    StepWriter writer = part_writer(draft, run);
    EMIT(draft, "DEVICE void part%d(const Arguments &args, Index run)\n{\n    constexpr int RUN = %d;\n", number, run);
    emit_indices(draft, &writer.axes, 0, (int)part->space.rank, "run");
    for (int i = 0; i < part->steps.count; i++)
        if (part->steps.items[i].kind != STEP_STORE)
            emit_step(&writer, i);
    for (int i = 0; i < part->steps.count; i++)
        if (part->steps.items[i].kind == STEP_STORE)
            emit_step(&writer, i);
    EMIT(draft, "}\n\n");
    draft->kernel = whole;
    return shape_count(&writer.axes.shape);
}

/* Each part has blocks of its own, so no warp diverges. */
static void write_kernel(Draft *draft, const Tactic *tactic)
{
    draft->template = "map.cu";
    const bool samples = kernel_samples(draft->kernel);
    define(draft, "THREADS", draft->threads = samples ? 128 : 256);
    /* Left to itself, ptxas saves registers by waiting for each corner of a sample in turn. */
    if (samples)
        text_format(&draft->constants, "#define LAUNCH_BOUNDS THREADS, 5\n");
    Text calls = text_create(draft->arena);
    for (int i = 0; i < kernel_part_count(draft->kernel); i++) {
        const int64_t runs = write_part(draft, i, tactic->setting);
        const char *run = "run";
        if (i > 0)
            run = arena_format(draft->arena, "run - %s", add_index(draft, NULL, draft->blocks * draft->threads));
        text_format(&calls, "    if (is_below(%s, %s))\n        return part%d(args, %s);\n", run,
                    add_index(draft, NULL, runs), i, run);
        draft->blocks += ceil_div(runs, draft->threads);
    }
    add_mirror(draft, draft->blocks);
    EMIT(draft, "DEVICE void at_run(const Arguments &args, Index run)\n{\n%s}\n", calls.chars);
}

const Family map_family = {"map", applies, .offer = offer, .write = write_kernel};
