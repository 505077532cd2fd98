/* Fused attention on the tensor cores of every GPU, with mma.sync. */
#include "cuda/emit/attention.h"

enum { PANEL = 128, LEAST_KEYS = 16 };
enum { TALL = 128, SHORT = 64 }; /* the queries of a tile. Only a tall one loads the next queries ahead. */

static int64_t depth_panels(const Attention *attention)
{
    return ceil_div(attention->depth * dtype_size(attention->type), PANEL);
}

static int64_t width_panels(const Attention *attention)
{
    return ceil_div(2 * attention->width, PANEL);
}

static int64_t shared_bytes(const Attention *attention, const AttentionTile *tile)
{
    const int64_t query_rows = tile->queries == TALL ? 2 * TALL : SHORT;
    const int64_t narrow_values = dtype_size(attention->type) == 1 ? tile->keys * width_panels(attention) * 64 : 0;
    return PANEL *
               (depth_panels(attention) * (query_rows + 2 * tile->keys) + 2 * width_panels(attention) * tile->keys) +
           narrow_values;
}

/* A tactic is the keys of a step, and is negative for a short tile. */
static AttentionTile tile_of(const Problem *problem, int setting)
{
    const Attention attention = attention_of(problem->kernel);
    AttentionTile tile = {setting > 0 ? TALL : SHORT, setting > 0 ? setting : -setting};
    const bool has_registers = setting < 0 || (depth_panels(&attention) == 1 && width_panels(&attention) == 1);
    tile.together = has_registers && 2 * shared_bytes(&attention, &tile) < problem->hardware->shared_bytes ? 2 : 1;
    return tile;
}

static void offer_tile(const Problem *problem, Tactics *tactics, int setting)
{
    const Attention attention = attention_of(problem->kernel);
    const AttentionTile tile = tile_of(problem, setting);
    const double speed = problem->hardware->has_wgmma ? 0.26 : 0.6;
    if (shared_bytes(&attention, &tile) <= problem->hardware->shared_bytes)
        add_tactic(tactics, setting, attention_microseconds(problem, &tile, speed), "%dx%d", (int)tile.queries,
                   (int)tile.keys);
}

/* With the least keys, a short tile of the largest heads fits every GPU. */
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
    bool is_wide = true;
    for (int which = QUERIES; which <= VALUES; which++)
        is_wide &= has_aligned_rows(&draft->kernel->operands[which], 16 / dtype_size(attention.type));
    draft->template = "attention_mma.cu";
    draft->threads = 2 * (int)tile.queries;
    draft->shared_bytes = (int)shared_bytes(&attention, &tile);
    define(draft, "COPY", is_wide ? 16 : 8);
    add_attention_tiles(draft, &tile);
    if (tile.queries == SHORT)
        draft->blocks = attention.heads * ceil_div(attention.queries, SHORT);
    add_attention(draft);
}

const Family attention_mma_family = {"attention-mma",        is_attention, attention_refusal,
                                     attention_wants_layout, offer,        write_kernel};
