/* Fused attention on Hopper's tensor cores. */
#include <math.h>

#include "cuda/emit/attention.h"
#include "cuda/emit/costs.h"
#include "cuda/emit/scores.h"
#include "cuda/emit/tensor_cores.h"

enum { WIDEST_SLICE = 256, SPARE_BYTES = 2 << 10 };

/* How a multiprocessor is shared: among blocks, their warpgroups that multiply, and their loaders. */
typedef struct Team {
    int groups, together;
    int registers, loader_registers; /* the second is 0 if the loader keeps its own */
    bool overlaps;
    int most_stages;
} Team;

/* The first that fits is the general one. */
static const Team TEAMS[] = {
    {2, 2, 104, 32, false, 4}, {2, 1, 232, 40, true, 3}, {3, 1, 160, 32, true, 3}, {4, 1, 112, 32, false, 3},
    {1, 2, 128, 0, true, 4},   {1, 1, 248, 0, true, 3},  {1, 4, 96, 32, false, 3},
};

/* A tactic's setting has one of these in each byte. */
typedef struct Schedule {
    int team, keys;
    bool is_general;
} Schedule;

static bool applies(const Problem *problem)
{
    return is_attention(problem) && may_use_wgmma(problem) && attention_of(problem->kernel).type != KILN_F32;
}

static AttentionTile tile_of(const Attention *attention, const Schedule *schedule)
{
    const Team *team = &TEAMS[schedule->team];
    AttentionTile tile = {64L * team->groups, schedule->keys, team->together};
    slice_width(attention, WIDEST_SLICE, dtype_size(attention->type) == 1 ? 32 : 8, &tile);
    return tile;
}

/* The sizes in attention_wgmma.cu's Shared. */
typedef struct Rings {
    int64_t row, values, stages, query_stages, bytes;
} Rings;

static Rings rings_of(const Problem *problem, const Schedule *schedule)
{
    const Attention attention = attention_of(problem->kernel);
    const AttentionTile tile = tile_of(&attention, schedule);
    const int64_t size = dtype_size(attention.type), depth_bytes = attention.depth * size;
    const int64_t row = depth_bytes <= 32 ? 32 : depth_bytes <= 64 ? 64 : 128, panels = ceil_div(depth_bytes, row);
    const int64_t values = round_up(tile.keys, 16), query_bytes = panels * tile.queries * row;
    const int64_t stage_bytes =
        panels * round_up(tile.keys * row, 1024) + ceil_div(tile.columns, 64) * values * (size == 1 ? 192 : 128);
    const int64_t room = problem->hardware->shared_bytes / tile.together - SPARE_BYTES;
    const int64_t query_stages = 2 * (query_bytes + stage_bytes) <= room ? 2 : 1;
    /* Shared memory is taken from L1, which biases need. */
    const int most_stages = attention_part(problem->kernel, PART_BIAS) ? 2 : TEAMS[schedule->team].most_stages;
    const int64_t stages = min_i64(most_stages, (room - query_stages * query_bytes) / stage_bytes);
    return (Rings){row, values, stages, query_stages,
                   query_stages * query_bytes + stages * stage_bytes + SPARE_BYTES / 2};
}

/* ptxas also wants each instruction to fit the registers that a thread has before it takes the loaders'. */
static bool fits(const Problem *problem, const Schedule *schedule)
{
    enum { ALL_REGISTERS = 64 << 10, OTHERS = 28 };
    const Kernel *kernel = problem->kernel;
    const Attention attention = attention_of(kernel);
    const Team *team = &TEAMS[schedule->team];
    const int64_t keys = schedule->keys, columns = tile_of(&attention, schedule).columns;
    const int64_t held = (columns + keys) / 2 + (team->overlaps ? round_up(keys, 16) / 4 : 0) +
                         (attention_part(kernel, PART_BIAS) || attention_part(kernel, PART_MASK) ? 4 : 0);
    const int at_launch = ALL_REGISTERS / (128 * (team->groups + 1) * team->together) / 8 * 8;
    return held + OTHERS <= team->registers && max_i64(keys / 2, columns / 2 + 4) + OTHERS <= at_launch &&
           rings_of(problem, schedule).stages >= 2;
}

/* How much longer the softmax takes. Biases are cheapest in whole tiles of a known size. */
static double bias_factor(const Kernel *kernel, const Schedule *schedule)
{
    if (!attention_part(kernel, PART_BIAS))
        return 1;
    return schedule->is_general ? 3 : attention_of(kernel).keys % schedule->keys ? 2.4 : 1.8;
}

/* A step takes as long as the multiprocessor's warps keep it busy, or as one warp takes alone. The constants are
 * clocks, fitted on an H200. */
static double estimate(const Problem *problem, const Schedule *schedule)
{
    const double busy_a_key = 4.1, alone_a_key = 10.3, a_step = 830, a_column = 8.4, set_up = 2;
    const Team *team = &TEAMS[schedule->team];
    const Attention a = attention_of(problem->kernel);
    const AttentionTile tile = tile_of(&a, schedule);
    const int64_t multiprocessors = problem->hardware->multiprocessors;
    const int64_t tiles = ceil_div(a.queries, tile.queries), items = a.heads * tiles * tile.slices;
    const double together = (double)min_i64(team->together, ceil_div(items, multiprocessors));
    /* In warpgroups, since those of a head's last tile may have no queries. */
    const double weighing = (double)ceil_div(a.queries, 16) / 4 / (double)tiles;
    const double multiplying = team->overlaps ? team->groups : (double)ceil_div(a.queries, 64) / (double)tiles;
    const double keys = (double)tile.keys * bias_factor(problem->kernel, schedule);
    const double depth = (double)round_up(a.depth * dtype_size(a.type), 32) / 2; /* as if in 16 bits */
    const double products =
        ((double)(tile.keys + 16) * depth + (double)((round_up(tile.keys, 16) + 16) * tile.columns)) / 36;
    const double busy = together * hypot(busy_a_key * keys * weighing, 0.7 * products * multiplying);
    const double alone = alone_a_key * keys + (team->overlaps ? 0.44 : 0.88) * products + a_step;
    const double item = steps_of_item(problem->kernel, &tile) * hypot(busy, alone) +
                        a_column * (double)tile.columns * weighing * together;
    const double spare_keys = team->overlaps && tile.keys % 16 ? 1.15 : 1;
    const double clocks = rounds_of_items(problem, &tile) * item * spare_keys;
    return LAUNCH_MICROSECONDS + set_up +
           overlapped(clocks_in_microseconds(problem, clocks), memory_microseconds(problem));
}

static void offer_schedule(const Problem *problem, Tactics *tactics, Schedule schedule)
{
    const Team *team = &TEAMS[schedule.team];
    const bool has_own_text = schedule.is_general && attention_part(problem->kernel, PART_BIAS);
    Tactic *tactic =
        add_tactic(tactics, schedule.team | schedule.keys << 8 | has_own_text << 16, estimate(problem, &schedule),
                   "%dx%d/%d%s", 64 * team->groups, schedule.keys, team->together, has_own_text ? " general" : "");
    tactic->is_general |= schedule.is_general;
}

/* The longest step of a team, or 0 if none is worth having. */
static int most_keys(const Problem *problem, int team)
{
    enum { MOST_KEYS = 128 };
    const int least = TEAMS[team].groups * TEAMS[team].together > 2 ? 64 : 32;
    for (int keys = MOST_KEYS; keys >= least; keys -= 8)
        if (fits(problem, &(Schedule){team, keys}))
            return keys;
    return 0;
}

/* Each team has even steps, and its longest, whose code suits any length. A short sequence may take just one. */
static void offer(const Problem *problem, Tactics *tactics)
{
    enum { LONGEST_STEP = 208, WINDOW = 64 };
    const Attention attention = attention_of(problem->kernel);
    const bool has_bias = attention_part(problem->kernel, PART_BIAS);
    bool has_general = false;
    for (int team = 0; team < COUNT_OF(TEAMS); team++) {
        const int most = most_keys(problem, team);
        if (!most)
            continue;
        offer_schedule(problem, tactics, (Schedule){team, (int)even_keys(&attention, most, has_bias ? 8 : 16)});
        offer_schedule(problem, tactics, (Schedule){team, most, !has_general});
        has_general = true;
        if (has_bias && attention.keys % WINDOW == 0 && most >= WINDOW)
            offer_schedule(problem, tactics, (Schedule){team, most / WINDOW * WINDOW});
        const Schedule whole = {team, (int)round_up(min_i64(attention.keys, LONGEST_STEP), 16)};
        if (attention.keys > most && attention.keys <= LONGEST_STEP && fits(problem, &whole))
            offer_schedule(problem, tactics, whole);
    }
}

/* The copy engine sees an operand's batch as one axis, whose step is the largest that divides all the batch's strides.
 */
static void add_boxes(Draft *draft, int which, const char *name, int64_t box_bytes, int64_t box_rows)
{
    const Operand *operand = &draft->kernel->operands[which];
    const int64_t size = dtype_size(operand->type), last = operand->shape.rank - 1;
    const int64_t rows = from_last(&operand->shape, 1), depth = from_last(&operand->shape, 0);
    const int64_t pitch = rows > 1 ? operand->access.strides[last - 1] : round_up(depth, 16 / size);
    Operand heads = merged_axes(operand, 0, (int)last - 1);
    int64_t step = 0, matrices = 1;
    for (int axis = 0; axis < heads.shape.rank; axis++)
        step = common_divisor(step, heads.access.strides[axis]);
    step = step ? step : pitch;
    for (int axis = 0; axis < heads.shape.rank; axis++) {
        heads.access.strides[axis] /= step;
        matrices += heads.access.strides[axis] * (heads.shape.dims[axis] - 1);
    }
    const TileSource tiles = {
        operand->type, {depth, rows, matrices, 1}, {pitch * size, step * size, step * size}, box_bytes, box_rows};
    add_tiles(draft, arena_format(draft->arena, "%s_map", name), operand->buffer, operand->access.offset, tiles);
    EMIT(draft, "DEVICE int %s_matrix(const Arguments &args, Index head)\n{\n", name);
    const char *matrix = emit_offset(draft, &heads, "head");
    EMIT(draft, "    return %s;\n}\n\n", matrix);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Schedule schedule = {tactic->setting & 0xff, tactic->setting >> 8 & 0xff, tactic->setting >> 16};
    const Problem problem = draft_problem(draft);
    const Attention attention = attention_of(draft->kernel);
    const AttentionTile tile = tile_of(&attention, &schedule);
    const Rings rings = rings_of(&problem, &schedule);
    const Team *team = &TEAMS[schedule.team];
    draft->template = "attention_wgmma.cu";
    draft->threads = 128 * (team->groups + 1);
    draft->shared_bytes = (int)rings.bytes;
    define(draft, "ROW", rings.row);
    define(draft, "STAGES", rings.stages);
    define(draft, "QUERY_STAGES", rings.query_stages);
    define(draft, "REGISTERS", team->registers);
    define(draft, "LOADER_REGISTERS", team->loader_registers);
    define(draft, "OVERLAPS", team->overlaps);
    text_format(&draft->constants, "#define MMA_SUM \"+f\"\n");
    emit_mma(draft, "score_mma", attention.type, (int)tile.keys, BOTH_IN_MEMORY);
    emit_mma(draft, "value_mma", weight_type(attention.type), (int)tile.columns, LEFT_IN_REGISTERS_RIGHT_ACROSS);
    add_boxes(draft, QUERIES, "query", rings.row, tile.queries);
    add_boxes(draft, KEYS, "key", rings.row, tile.keys);
    add_boxes(draft, VALUES, "value", 64L * dtype_size(attention.type), rings.values);
    add_attention_tiles(draft, &tile, schedule.is_general);
}

const Family attention_wgmma_family = {"attention-wgmma",      applies, type_refusal,
                                       attention_wants_layout, offer,   write_kernel};
