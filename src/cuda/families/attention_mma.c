/* Fused attention on the tensor cores of every GPU, with mma.sync. */
#include "cuda/emit/attention.h"
#include "cuda/emit/costs.h"
#include "cuda/emit/tensor_cores.h"

enum { PANEL = 128, LEAST_KEYS = 16, WIDEST_SLICE = 256 };
enum { TALL = 128, SHORT = 64 }; /* the queries of a tile. Only a tall one loads the next queries ahead. */

static int64_t depth_panels(const Attention *attention)
{
    return ceil_div(attention->depth * dtype_size(attention->type), PANEL);
}

static int64_t width_panels(const Attention *attention, const AttentionTile *tile)
{
    return ceil_div(tile->columns * dtype_size(weight_type(attention->type)), PANEL);
}

static int64_t shared_bytes(const Attention *attention, const AttentionTile *tile)
{
    const int64_t query_rows = tile->queries == TALL ? 2 * TALL : SHORT;
    const int64_t narrow_values =
        dtype_size(attention->type) == 1 ? tile->keys * width_panels(attention, tile) * 64 : 0;
    return PANEL * (depth_panels(attention) * (query_rows + 2 * tile->keys) +
                    2 * width_panels(attention, tile) * tile->keys) +
           narrow_values;
}

/* A tactic is the keys of a step, and is negative for a short tile. */
static AttentionTile tile_of(const Problem *problem, int setting)
{
    const Attention attention = attention_of(problem->kernel);
    AttentionTile tile = {setting > 0 ? TALL : SHORT, setting > 0 ? setting : -setting, 1};
    slice_width(&attention, WIDEST_SLICE, 16, &tile);
    const bool has_registers = setting < 0 || (depth_panels(&attention) == 1 && width_panels(&attention, &tile) == 1);
    tile.together = has_registers && 2 * shared_bytes(&attention, &tile) < problem->hardware->shared_bytes ? 2 : 1;
    return tile;
}

static bool fits(const Problem *problem, const AttentionTile *tile)
{
    const Attention attention = attention_of(problem->kernel);
    return shared_bytes(&attention, tile) <= problem->hardware->shared_bytes;
}

static const char *refuses(const Problem *problem)
{
    if (type_refusal(problem))
        return type_refusal(problem);
    const AttentionTile least = tile_of(problem, -LEAST_KEYS);
    return fits(problem, &least) ? NULL : "its heads are too large for shared memory; use --precision fp16";
}

static double estimate(const Problem *problem, const AttentionTile *tile)
{
    const double step_clocks = 500, tile_clocks = 1400, clocks_a_bias = 0.24, set_up = 2;
    const Hardware *hardware = problem->hardware;
    const Attention a = attention_of(problem->kernel);
    const double speed = (hardware->has_wgmma ? 0.26 : 0.6) / (a.type == KILN_F32 ? 2.5 : 1); /* of the FP16 rate */
    const double operations_a_clock = speed * hardware->rates.fp16 / hardware->hertz / hardware->multiprocessors;
    const double a_score = 2.0 * (double)(a.depth + tile->columns) / operations_a_clock +
                           (scales_first(problem->kernel) ? clocks_a_bias : 0);
    const double scores = (double)(min_i64(tile->queries, round_up(a.queries, 64)) * tile->keys); /* of a step */
    const double steps = steps_of_item(problem->kernel, tile);
    AttentionTile alone = *tile;
    alone.together = 1;
    const double busy = rounds_of_items(problem, &alone) * steps * scores * a_score;
    const double waits = rounds_of_items(problem, tile) * (steps * step_clocks + tile_clocks);
    return LAUNCH_MICROSECONDS + set_up +
           overlapped(clocks_in_microseconds(problem, busy + waits), memory_microseconds(problem));
}

static void offer_tile(const Problem *problem, Tactics *tactics, int setting)
{
    const AttentionTile tile = tile_of(problem, setting);
    if (fits(problem, &tile))
        add_tactic(tactics, setting, estimate(problem, &tile), "%dx%d", (int)tile.queries, (int)tile.keys);
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Attention attention = attention_of(problem->kernel);
    const int most = max_i64(attention.depth, attention.width) <= 64 ? 80 : 32;
    for (int keys = most; keys >= LEAST_KEYS; keys -= LEAST_KEYS) {
        offer_tile(problem, tactics, -keys);
        offer_tile(problem, tactics, keys);
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    const Attention attention = attention_of(draft->kernel);
    const AttentionTile tile = tile_of(&problem, tactic->setting);
    draft->template = "attention_mma.cu";
    draft->threads = 2 * (int)tile.queries;
    draft->shared_bytes = (int)shared_bytes(&attention, &tile);
    add_attention_tiles(draft, &tile, true);
    if (tile.queries == SHORT)
        draft->blocks = attention.heads * ceil_div(attention.queries, SHORT) * tile.slices;
}

const Family attention_mma_family = {"attention-mma",        is_attention, refuses,
                                     attention_wants_layout, offer,        write_kernel};
