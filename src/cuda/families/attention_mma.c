/* Fused attention on the tensor cores of every GPU, with mma.sync. */
#include "cuda/emit/attention.h"
#include "cuda/emit/tensor_cores.h"

enum { PANEL = 128, LEAST_KEYS = 16, WIDEST_SLICE = 256 };
enum { TALL = 128, SHORT = 64 }; /* the queries of a tile. Only a tall one loads the next queries ahead. */

static int64_t depth_panels(const Attention *attention)
{
    return ceil_div(attention->depth * dtype_size(attention->type), PANEL);
}

static int64_t width_panels(const AttentionTile *tile)
{
    return ceil_div(tile->columns * dtype_size(tile->weight), PANEL);
}

static int64_t shared_bytes(const Attention *attention, const AttentionTile *tile)
{
    const int64_t query_rows = tile->queries == TALL ? 2 * TALL : SHORT;
    const int64_t narrow_values = dtype_size(attention->type) == 1 ? tile->keys * width_panels(tile) * 64 : 0;
    return PANEL * (depth_panels(attention) * (query_rows + 2 * tile->keys) + 2 * width_panels(tile) * tile->keys) +
           narrow_values;
}

/* A tactic is the keys of a step, and is negative for a short tile. */
static AttentionTile tile_of(const Problem *problem, int setting)
{
    const Attention attention = attention_of(problem->kernel);
    AttentionTile tile = {setting > 0 ? TALL : SHORT, setting > 0 ? setting : -setting, 1, weight_type(attention.type)};
    slice_width(&attention, WIDEST_SLICE, 16, &tile);
    const bool has_registers = setting < 0 || (depth_panels(&attention) == 1 && width_panels(&tile) == 1);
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

static void offer_tile(const Problem *problem, Tactics *tactics, int setting)
{
    const AttentionTile tile = tile_of(problem, setting);
    const double speed = (problem->hardware->has_wgmma ? 0.26 : 0.6) / (tile.weight == KILN_F32 ? 2.5 : 1);
    if (fits(problem, &tile))
        add_tactic(tactics, setting, attention_microseconds(problem, &tile, speed), "%dx%d", (int)tile.queries,
                   (int)tile.keys);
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
