/* Attention of a few queries, with its keys split among warps, and on Hopper among the blocks of a cluster too. */
#include <math.h>

#include "cuda/emit/attention.h"
#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/tensor_cores.h"

enum { MOST_QUERIES = 16, MOST_SPLITS = 8, TURN_KEYS = 16, RUN = 4 };

/* The constants of attention_split.cu. A tactic has one in each byte. */
typedef struct Splitting {
    int rows, warps, splits;
} Splitting;

static bool applies(const Problem *problem)
{
    if (!is_attention(problem))
        return false;
    const Attention attention = attention_of(problem->kernel);
    return attention.queries <= MOST_QUERIES && dtype_size(attention.type) == 2;
}

/* How many neighbouring heads read the same keys and values. */
static int64_t group_size(const Kernel *kernel)
{
    int64_t group = 1;
    for (int64_t axis = kernel->space.rank - 3; axis >= 0; axis--) {
        if (kernel->operands[KEYS].access.strides[axis] || kernel->operands[VALUES].access.strides[axis])
            break;
        group *= kernel->space.dims[axis];
    }
    return group;
}

static int64_t stacked_rows(const Kernel *kernel)
{
    return group_size(kernel) * attention_of(kernel).queries;
}

static int64_t tile_count(const Kernel *kernel, int rows)
{
    return attention_of(kernel).heads / group_size(kernel) * ceil_div(stacked_rows(kernel), rows);
}

static int shared_bytes(const Attention *attention, const Splitting *splitting)
{
    enum { SHARE_BYTES = 32, SLACK = 48 };
    const int64_t of_warps = (attention->width + 6) * splitting->warps * splitting->rows * (int64_t)sizeof(float);
    const int64_t runs =
        splitting->splits > 1 ? round_up(splitting->rows * attention->width / RUN, splitting->splits) : 1;
    return (int)(of_warps + runs * SHARE_BYTES + SLACK);
}

static double estimate(const Problem *problem, const Splitting *splitting)
{
    const double set_up = 0.8, by_cluster = 0.4, turn_clocks = 700, bytes_a_clock = 48, clocks_a_sum = 0.06;
    const Attention a = attention_of(problem->kernel);
    const int64_t blocks = tile_count(problem->kernel, splitting->rows) * splitting->splits;
    const double waves = (double)ceil_div(blocks, problem->hardware->multiprocessors);
    const double keys = (double)a.keys / splitting->splits, turns = 0.5 + keys / TURN_KEYS / splitting->warps;
    const double waits = turns * turn_clocks * fmax(1, waves * splitting->warps / 12);
    const double loads = waves * keys * 2 * (double)(a.depth + a.width) / bytes_a_clock;
    const double merging = waves * splitting->warps * splitting->rows * (double)a.width * clocks_a_sum;
    return LAUNCH_MICROSECONDS + set_up + (splitting->splits > 1 ? by_cluster : 0) +
           overlapped(clocks_in_microseconds(problem, overlapped(waits, loads) + merging),
                      memory_microseconds(problem));
}

static void offer_splitting(const Problem *problem, Tactics *tactics, Splitting splitting, bool is_general)
{
    const Attention attention = attention_of(problem->kernel);
    if (shared_bytes(&attention, &splitting) > problem->hardware->shared_bytes)
        return;
    Tactic *tactic = add_tactic(tactics, splitting.rows | splitting.warps << 8 | splitting.splits << 16,
                                estimate(problem, &splitting), "%d rows, %d warps/%d", splitting.rows, splitting.warps,
                                splitting.splits);
    tactic->starts_early = true;
    tactic->is_general = is_general;
}

/* A large head leaves registers for only half a tile of rows, and for few warps. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const Attention attention = attention_of(problem->kernel);
    const int64_t size = max_i64(attention.depth, attention.width);
    const int most_rows = size > 128 ? 8 : 16;
    int rows = 2;
    while (rows < most_rows && rows < stacked_rows(problem->kernel))
        rows *= 2;
    const int most_warps = size <= 64 ? 16 : size <= 128 && rows <= 8 ? 12 : 8;
    const int most_splits = may_use_clusters(problem) ? MOST_SPLITS : 1;
    for (int splits = 1; splits <= most_splits; splits *= 2) {
        if (splits > 1 && tile_count(problem->kernel, rows) * splits > 3L * problem->hardware->multiprocessors)
            break;
        for (int warps = 4; warps <= most_warps; warps += 4)
            offer_splitting(problem, tactics, (Splitting){rows, warps, splits}, false);
    }
    offer_splitting(problem, tactics, (Splitting){most_rows, 4, most_splits}, true);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Kernel *kernel = draft->kernel;
    const Attention attention = attention_of(kernel);
    const Splitting splitting = {tactic->setting & 0xff, tactic->setting >> 8 & 0xff, tactic->setting >> 16};
    draft->template = "attention_split.cu";
    draft->threads = 32 * splitting.warps;
    draft->blocks = tile_count(kernel, splitting.rows) * splitting.splits;
    draft->shared_bytes = shared_bytes(&attention, &splitting);
    define(draft, "ROWS", splitting.rows);
    define(draft, "WARPS", splitting.warps);
    define(draft, "SPLITS", splitting.splits);
    text_format(&draft->constants, "#define CLUSTER%s\n",
                splitting.splits > 1 ? " __cluster_dims__(SPLITS, 1, 1)" : "");
    add_index(draft, "group", group_size(kernel));
    add_index(draft, "stacked", stacked_rows(kernel));
    add_extent(draft, "head_queries", attention.queries);
    add_extent(draft, "row_tiles", ceil_div(stacked_rows(kernel), splitting.rows));
    write_epilogue(draft, RUN, 0);
    add_attention(draft);
}

const Family attention_split_family = {"attention-split", applies,   attention_refusal, attention_wants_layout, offer,
                                       write_kernel,      "decoding"};
