/* Fused attention on Hopper's tensor cores. */
#include "cuda/emit/attention.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/tensor_cores.h"

/* How a multiprocessor's registers are shared. */
typedef struct Team {
    int groups, together, registers, most_keys;
} Team;

static const Team TEAMS[] = {{4, 1, 112, 104}, {3, 1, 160, 128}, {2, 2, 104, 64}, {1, 2, 0, 104}, {2, 1, 232, 128}};
enum { SMALLEST_TEAM = 3 };
enum { WIDE_TEAM = COUNT_OF(TEAMS) - 1 }; /* the only one with registers enough for heads over 64 */

static bool applies(const Problem *problem)
{
    return is_attention(problem) && may_use_wgmma(problem);
}

static const char *refuses(const Problem *problem)
{
    if (attention_refusal(problem))
        return attention_refusal(problem);
    for (int which = QUERIES; which <= VALUES; which++)
        if (!find_tiles(problem->kernel, which, &(TileSource){0}))
            return "TMA needs rows that are aligned to 16 bytes, in a batch of at most two axes";
    return NULL;
}

/* A tactic is a team, with even steps or with the longest, whose code suits any length. */
static AttentionTile tile_of(const Attention *attention, int setting)
{
    const Team *team = &TEAMS[setting / 2];
    const int64_t head = max_i64(attention->depth, attention->width);
    const int64_t most = head > 192 ? 32 : head > 128 ? 48 : team->most_keys;
    return (AttentionTile){64L * team->groups, setting % 2 ? most : even_keys(attention, most), team->together};
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Attention attention = attention_of(problem->kernel);
    const bool is_wide = max_i64(attention.depth, attention.width) > 64;
    for (int setting = 0; setting < 2 * COUNT_OF(TEAMS); setting++) {
        if (is_wide != (setting / 2 == WIDE_TEAM))
            continue;
        const AttentionTile tile = tile_of(&attention, setting);
        Tactic *tactic = add_tactic(tactics, setting, attention_microseconds(problem, &tile, 0.54), "%dx%d",
                                    (int)tile.queries, (int)tile.keys);
        tactic->is_general = setting % 2 && setting / 2 >= SMALLEST_TEAM;
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    enum { MOST_STAGES = 4, SPARE = 2 << 10 };
    static const char *const names[] = {"query_map", "key_map", "value_map"};
    const Kernel *kernel = draft->kernel;
    const Attention attention = attention_of(kernel);
    const AttentionTile tile = tile_of(&attention, tactic->setting);
    const Team *team = &TEAMS[tactic->setting / 2];
    const int64_t size = dtype_size(attention.type), depth_bytes = attention.depth * size;
    const int64_t row = depth_bytes <= 32 ? 32 : depth_bytes <= 64 ? 64 : 128, panels = ceil_div(depth_bytes, row);
    const int64_t values = round_up(tile.keys, 16), query_bytes = 2 * panels * tile.queries * row;
    const int64_t stage_bytes =
        panels * round_up(tile.keys * row, 1024) + ceil_div(attention.width, 64) * values * (size == 1 ? 192 : 128);
    const int64_t room = draft->hardware->shared_bytes / team->together - SPARE - query_bytes;
    const int64_t stages = min_i64(MOST_STAGES, room / stage_bytes);
    draft->template = "attention_wgmma.cu";
    draft->threads = 128 * (team->groups + 1);
    draft->shared_bytes = (int)(query_bytes + stages * stage_bytes + SPARE / 2);
    define(draft, "ROW", row);
    define(draft, "STAGES", stages);
    define(draft, "REGISTERS", team->registers);
    define_mma(draft, attention.type, (int)tile.keys);
    for (int which = QUERIES; which <= VALUES; which++) {
        TileSource tiles;
        find_tiles(kernel, which, &tiles);
        tiles.box_bytes = which == VALUES ? 64 * size : row;
        tiles.box_rows = which == QUERIES ? tile.queries : which == KEYS ? tile.keys : values;
        add_tiles(draft, names[which], kernel->operands[which].buffer, kernel->operands[which].access.offset, tiles);
    }
    add_extent(draft, "inner_batches", inner_batches(kernel));
    add_attention_tiles(draft, &tile);
    add_attention(draft);
}

const Family attention_wgmma_family = {"attention-wgmma",      applies, refuses,
                                       attention_wants_layout, offer,   write_kernel};
