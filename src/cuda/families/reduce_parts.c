/* Small kernels with reductions that share a launch with each other and with maps, as the norms of a decoder's query
 * and key heads do with the writes to its cache. Each part has blocks of its own. It also runs maps that have an early
 * part. */
#include "cuda/emit/costs.h"
#include "cuda/emit/parts.h"
#include "cuda/emit/steps.h"
#include "cuda/families/reduce.h"

extern const Family map_family;

enum { THREADS = 256, WARP = 32, LONGEST_RUN = 16 };

/* The tactics. The second has the same code for all lengths and alignments. */
enum { BY_WARPS, LOOPED };

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    return (kernel->kind == KERNEL_REDUCE && kernel->parts.count) || kernel_has_early_part(kernel);
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const double two_trips = 1;
    const double microseconds = LAUNCH_MICROSECONDS + overlapped(two_trips, memory_microseconds(problem));
    add_tactic(tactics, BY_WARPS, microseconds, "by warps");
    add_tactic(tactics, LOOPED, 1.5 * microseconds, "looped")->is_general = true;
}

static int lanes_for(const Kernel *rows)
{
    const int64_t length = shape_span(&rows->space, rows->space.rank - rows->reduced_rank, rows->space.rank);
    int lanes = 1;
    while (lanes < WARP && (int64_t)lanes * longest_aligned_run(rows) < length)
        lanes *= 2;
    return lanes;
}

/* Returns its blocks. */
static int64_t write_part(Draft *draft, int number, bool is_looped)
{
    Draft part = begin_part(draft, kernel_part(draft->arena, draft->kernel, number));
    if (part.kernel->kind == KERNEL_REDUCE)
        write_rows(&part, is_looped ? 0 : lanes_for(part.kernel), THREADS);
    else
        map_family.write(&part, &(Tactic){.setting = is_looped ? 1 : LONGEST_RUN});
    EMIT(&part, "\n#include \"%s\"\n", part.kernel->kind == KERNEL_REDUCE ? "rows_part.cuh" : "map_part.cuh");
    end_part(draft, &part, arena_format(draft->arena, "part%d", number));
    return part.blocks;
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    draft->template = "reduce_parts.cu";
    define(draft, "THREADS", draft->threads = THREADS);
    define(draft, "HAS_EARLY_PART", kernel_has_early_part(draft->kernel));
    write_early_fetches(draft);
    EMIT(draft,
         "DEVICE void start_part(bool is_early);\n\nDEVICE void at_block(const Arguments &args, Index block)\n{\n");
    for (int i = 0; i < draft->kernel->parts.count; i++) {
        const int64_t blocks = write_part(draft, i, tactic->setting == LOOPED);
        const char *count = add_index(draft, NULL, blocks);
        EMIT(draft,
             "    if (block < %s) {\n        start_part(%d);\n        return part%d::at_block(args.part%d, block);\n   "
             " }\n    block -= %s;\n",
             count, draft->kernel->parts.items[i].is_early, i, i, count);
        draft->blocks += blocks;
    }
    EMIT(draft, "}\n");
}

const Family reduce_parts_family = {"reduce-parts", applies, .offer = offer, .write = write_kernel,
                                    .takes_parts = true};
