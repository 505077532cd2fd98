/* Fused attention on Hopper's tensor cores. */
#include <string.h>

#include "cuda/emit/attention.h"
#include "cuda/emit/scores.h"
#include "cuda/emit/tensor_cores.h"

enum { WIDEST_SLICE = 256, SPARE_BYTES = 2 << 10 };

/* How a multiprocessor's registers are shared: among warpgroups that multiply, and the loaders. */
typedef struct Team {
    int groups, together, registers, loader_registers;
} Team;

static const Team TEAMS[] = {{1, 1, 0, 0},    {2, 1, 232, 40}, {3, 1, 160, 32},
                             {4, 1, 112, 32}, {1, 2, 0, 0},    {2, 2, 104, 32}};

/* A tactic's setting has these in its bytes. */
typedef struct Schedule {
    uint8_t team, key_eighths;
    bool overlaps : 1, takes_turns : 1, has_fp8_weights : 1, is_general : 1;
    uint8_t run : 2;
    uint8_t stages;
} Schedule;

static bool applies(const Problem *problem)
{
    return is_attention(problem) && may_use_wgmma(problem) && attention_of(problem->kernel).type != KILN_F32;
}

static AttentionTile tile_of(const Attention *attention, Schedule schedule)
{
    const Team *team = &TEAMS[schedule.team];
    const DType weight = schedule.has_fp8_weights ? KILN_E4M3 : weight_type(attention->type);
    AttentionTile tile = {64L * team->groups, 8L * schedule.key_eighths, team->together, weight, 8 >> schedule.run};
    slice_width(attention, WIDEST_SLICE, dtype_size(attention->type) == 1 ? 32 : 8, &tile);
    return tile;
}

/* The sizes in attention_wgmma.cu's Shared. */
typedef struct Rings {
    int64_t row, values, stages, query_stages, bytes;
} Rings;

static Rings rings_of(const Problem *problem, const AttentionTile *tile, int most_stages)
{
    const Attention attention = attention_of(problem->kernel);
    const int64_t size = dtype_size(attention.type), depth_bytes = attention.depth * size;
    const int64_t row = depth_bytes <= 32 ? 32 : depth_bytes <= 64 ? 64 : 128, panels = ceil_div(depth_bytes, row);
    const int64_t values = round_up(tile->keys, 32 / dtype_size(tile->weight));
    const int64_t value_panels = ceil_div(tile->columns, 64) * values * 64, query_bytes = panels * tile->queries * row;
    const int64_t stage_bytes = panels * round_up(tile->keys * row, 1024) + (size == 1 ? value_panels : 0) +
                                (tile->weight == KILN_E4M3 ? round_up(values, 128) * tile->columns : 2 * value_panels);
    const int64_t room = problem->hardware->shared_bytes / tile->together - SPARE_BYTES;
    const int64_t query_stages = 2 * (query_bytes + stage_bytes) <= room ? 2 : 1;
    const int64_t stages = min_i64(most_stages, (room - query_stages * query_bytes) / stage_bytes);
    return (Rings){row, values, stages, query_stages,
                   query_stages * query_bytes + stages * stage_bytes + SPARE_BYTES / 2};
}

static void offer_schedule(const Problem *problem, Tactics *tactics, Schedule schedule)
{
    const Attention attention = attention_of(problem->kernel);
    const AttentionTile tile = tile_of(&attention, schedule);
    int setting;
    memcpy(&setting, &schedule, sizeof setting);
    const double speed = schedule.takes_turns ? 0.66 : schedule.overlaps ? 0.6 : 0.54;
    const bool fixes_sizes = attention_part(problem->kernel, PART_BIAS) && !schedule.is_general;
    Tactic *tactic =
        add_tactic(tactics, setting, attention_microseconds(problem, &tile, speed) * (fixes_sizes ? 0.8 : 1),
                   "%dx%d%s%s", (int)tile.queries, (int)tile.keys,
                   schedule.takes_turns ? " turns"
                   : schedule.overlaps  ? " overlap"
                                        : "",
                   fixes_sizes ? " fixed" : "");
    tactic->is_general |= schedule.is_general;
}

/* The longest step for which a schedule has the registers and the shared memory; 0 if none is worth having. */
static int64_t most_keys(const Problem *problem, Schedule schedule)
{
    enum { LEAST_KEYS = 32, MOST_KEYS = 128 };
    const Attention attention = attention_of(problem->kernel);
    const Team *team = &TEAMS[schedule.team];
    const int registers = team->registers ? team->registers : 255 / team->together;
    const int spare =
        attention_part(problem->kernel, PART_BIAS) || attention_part(problem->kernel, PART_MASK) ? 30 : 28;
    for (int keys = MOST_KEYS; keys >= LEAST_KEYS; keys -= 8) {
        schedule.key_eighths = keys / 8;
        const AttentionTile tile = tile_of(&attention, schedule);
        const int64_t held = (tile.columns + keys) / 2 + (schedule.overlaps ? round_up(keys, 16) / 4 : 0);
        if (held + spare <= registers && rings_of(problem, &tile, schedule.stages).stages >= 2)
            return keys;
    }
    return 0;
}

/* Each has even steps, or the longest, whose code suits any length. */
static void offer(const Problem *problem, Tactics *tactics)
{
    static const Schedule schedules[] = {
        {2, 0, true, true, .stages = 3}, {1, 0, true, true, .stages = 3}, {3, .stages = 3}, {5, .stages = 4},
        {4, 0, true, .stages = 4},       {0, 0, true, .stages = 3}};
    const Attention attention = attention_of(problem->kernel);
    bool has_general = false;
    for (int i = 0; i < COUNT_OF(schedules); i++) {
        Schedule schedule = schedules[i];
        const int64_t most = most_keys(problem, schedule);
        if (!most)
            continue;
        schedule.key_eighths = even_keys(&attention, most, 16) / 8;
        offer_schedule(problem, tactics, schedule);
        schedule.key_eighths = most / 8;
        schedule.is_general = !has_general;
        has_general = true;
        offer_schedule(problem, tactics, schedule);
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

/* One wgmma of any width, since PTX wants every accumulator named. Its left operand is a descriptor, or registers. */
static void emit_mma(Draft *draft, const char *name, DType type, int width, bool reads_registers)
{
    const int count = width / 2;
    EMIT(draft, "DEVICE void %s(float *d, %sa, u64 b, u32 adds)\n{\n", name, reads_registers ? "const u32 *" : "u64 ");
    EMIT(draft, "    asm volatile(\"{ .reg .pred p; setp.ne.u32 p, %%%d, 0; wgmma.mma_async.sync.aligned.m64n%d%s {",
         count, width, mma_kind(type));
    for (int i = 0; i < count; i++)
        EMIT(draft, "%s%%%d", i ? "," : "", i);
    if (reads_registers)
        EMIT(draft, "}, {%%%d,%%%d,%%%d,%%%d}", count + 2, count + 3, count + 4, count + 5);
    else
        EMIT(draft, "}, %%%d", count + 2);
    const char *transposes = reads_registers ? ", 1" : ", 0, 0";
    EMIT(draft, ", %%%d, p, 1, 1%s; }\"\n        :", count + 1, dtype_size(type) == 2 ? transposes : "");
    for (int i = 0; i < count; i++)
        EMIT(draft, "%s \"+f\"(d[%d])", i ? "," : "", i);
    EMIT(draft, "\n        : \"r\"(adds), \"l\"(b), %s);\n}\n\n",
         reads_registers ? "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])" : "\"l\"(a)");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    Schedule schedule;
    memcpy(&schedule, &tactic->setting, sizeof schedule);
    const Problem problem = draft_problem(draft);
    const Attention attention = attention_of(draft->kernel);
    const AttentionTile tile = tile_of(&attention, schedule);
    const Rings rings = rings_of(&problem, &tile, schedule.stages);
    const Team *team = &TEAMS[schedule.team];
    draft->template = "attention_wgmma.cu";
    draft->threads = 128 * (team->groups + 1);
    draft->shared_bytes = (int)rings.bytes;
    define(draft, "ROW", rings.row);
    define(draft, "STAGES", rings.stages);
    define(draft, "QUERY_STAGES", rings.query_stages);
    define(draft, "REGISTERS", team->registers);
    define(draft, "LOADER_REGISTERS", team->loader_registers);
    define(draft, "OVERLAPS", schedule.overlaps);
    define(draft, "TAKES_TURNS", schedule.takes_turns);
    text_format(&draft->constants, "#define MMA_SUM \"+f\"\n");
    emit_mma(draft, "score_mma", attention.type, (int)tile.keys, false);
    emit_mma(draft, "value_mma", tile.weight, (int)tile.columns, true);
    add_boxes(draft, QUERIES, "query", rings.row, tile.queries);
    add_boxes(draft, KEYS, "key", rings.row, tile.keys);
    add_boxes(draft, VALUES, "value", 64L * dtype_size(attention.type), rings.values);
    add_attention_tiles(draft, &tile, schedule.is_general);
}

const Family attention_wgmma_family = {"attention-wgmma",      applies, type_refusal,
                                       attention_wants_layout, offer,   write_kernel};
