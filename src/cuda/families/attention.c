/* Writes fused attention, for tensor cores or plain. */
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"

enum { QUERIES, KEYS, VALUES, BIAS, KEEP };
enum { PLAIN_QUERIES = 16, PLAIN_KEYS = 32 };

static bool is_aligned(const Operand *operand, int64_t elements)
{
    const int last = (int)operand->shape.rank - 1;
    bool aligned = operand->access.strides[last] == 1 && operand->access.offset % elements == 0 &&
                   operand->shape.dims[last] % elements == 0;
    for (int axis = 0; axis < last; axis++)
        aligned &= operand->access.strides[axis] >= 0 && operand->access.strides[axis] % elements == 0;
    return aligned && operand->access.strides[last - 1] < 1 << 22;
}

bool attention_wants_copy(const Plan *plan, const Kernel *kernel, int operand, const Route *route, Access *layout)
{
    (void)plan, (void)route;
    *layout = access_dense(&kernel->operands[operand].shape);
    return operand < BIAS && !is_aligned(&kernel->operands[operand], 8);
}

static void emit_rows(Draft *draft, int which, const char *name)
{
    const Operand *operand = &draft->kernel->operands[which];
    const int last = (int)operand->shape.rank - 1, size = dtype_size(operand->type);
    const Operand heads = merged_axes(operand, 0, last - 1);
    const char *pitch =
        add_index(draft, arena_format(draft->arena, "%s_pitch", name), operand->access.strides[last - 1] * size);
    add_index(draft, arena_format(draft->arena, "%s_step", name), operand->access.strides[last]);
    EMIT(draft, "DEVICE const char *%s_row(const Arguments &args, Index head, Index row)\n{\n", name);
    const char *offset = emit_offset(draft, &heads, "head");
    EMIT(draft, "    return %s + i64(%s) * %d + i64(row) * %s;\n}\n\n",
         add_address(draft, NULL, operand->buffer, operand->type, operand->access.offset), offset, size, pitch);
}

static void emit_masks(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    EMIT(draft, "DEVICE float masked_score(const Arguments &args, Index head, Index query, Index key, float "
                "product)\n{\n    float score = __fmul_rn(product, args.scale);\n");
    for (int which = kernel->operand_count - 1; which >= BIAS; which--) {
        const Operand *mask = &kernel->operands[which];
        const int last = (int)mask->shape.rank - 1;
        const Operand heads = merged_axes(mask, 0, last - 1);
        EMIT(draft, "    {\n    Index which = head;\n    const Index at0 = query, at1 = key;\n");
        const char *of_head = emit_offset(draft, &heads, "which"),
                   *within = offset_text(draft, &(Axes){.prefix = "at"}, 0, 2, mask->access.strides + last - 1);
        EMIT(draft, "    const auto mask = load<%s>(%s, %s + %s);\n    score = %s;\n    }\n", type_name(mask->type),
             add_address(draft, NULL, mask->buffer, mask->type, mask->access.offset), of_head, within,
             which == KEEP ? "mask ? score : 0" : "score + mask");
    }
    EMIT(draft, "    return score;\n}\n\n");
}

/* ---- Tensor cores ---- */

/* As few steps as `most` keys in each allow, as even as they can be. */
static int64_t even_keys(const Kernel *kernel, int64_t most)
{
    const int64_t keys = from_last(&kernel->operands[KEYS].shape, 1);
    return min_i64(most, round_up(ceil_div(keys, ceil_div(keys, most)), 16));
}

static bool share_a_factor(int64_t a, int64_t b)
{
    return b ? share_a_factor(b, a % b) : a > 1;
}

static void share_out(Draft *draft, int64_t queries, int64_t keys, int together)
{
    const Kernel *kernel = draft->kernel;
    const DType half = kernel->operands[QUERIES].type == KILN_BF16 ? KILN_BF16 : KILN_F16;
    const int64_t tiles = ceil_div(from_last(&kernel->space, 1), queries),
                  items = shape_span(&kernel->space, 0, kernel->space.rank - 2) * tiles;
    draft->blocks = min_i64(items, (int64_t)together * draft->gpu->multiprocessors);
    /* A head's last tile may be nearly empty, and no block should get only those. */
    while (draft->blocks < items && from_last(&kernel->space, 1) % queries && share_a_factor(draft->blocks, tiles))
        draft->blocks--;
    define(draft, "QUERIES", queries);
    define(draft, "KEYS", keys);
    define(draft, "BLOCKS_TOGETHER", together);
    define(draft, "HAS_MASK", kernel->operand_count > BIAS || !(kernel->attr.attention.scale > 0));
    define_type(draft, "Half", half);
    text_format(&draft->constants, "#define HALF_KIND \"%s\"\n", mma_kind(half));
    add_index(draft, "items", items);
    add_mirror(draft, items);
    add_extent(draft, "query_tiles", tiles);
    write_epilogue(draft, 8, 0);
}

/* The later variants are all the sizes of a step. */
static bool shape_for_ampere(Draft *draft, int variant, int64_t depth, int64_t width)
{
    enum { TILE = 128, PANEL = 128 };
    const Kernel *kernel = draft->kernel;
    const int64_t size = dtype_size(kernel->operands[QUERIES].type), most = max_i64(depth, width) <= 64 ? 80 : 32;
    const int64_t keys = variant ? most - 16L * (variant - 1) : even_keys(kernel, most);
    const int64_t depth_panels = ceil_div(depth * size, PANEL), width_panels = ceil_div(2 * width, PANEL);
    draft->template = "ampere_attention.cu";
    draft->threads = 256;
    draft->shared_bytes = (int)(2L * PANEL * (depth_panels * (TILE + keys) + width_panels * keys) +
                                (size == 1 ? keys * width_panels * 64 : 16));
    bool is_wide = true;
    for (int which = QUERIES; which <= VALUES; which++)
        is_wide &= is_aligned(&kernel->operands[which], 16 / size);
    define(draft, "COPY", is_wide ? 16 : 8);
    share_out(draft, TILE, keys, depth_panels == 1 && width_panels == 1 ? 2 : 1);
    return keys > 0;
}

/* How a multiprocessor's registers are shared. */
typedef struct Team {
    int groups, together, registers, most_keys;
} Team;

static const Team FOUR = {4, 1, 112, 104}, THREE = {3, 1, 160, 128}, TWO_TWICE = {2, 2, 104, 64},
                  ONE_TWICE = {1, 2, 0, 104}, TWO = {2, 1, 232, 128};

/* The first suits the shape best: as many groups as have queries, but few if that leaves multiprocessors idle. */
static bool choose_team(const Draft *draft, int64_t largest_head, int variant, Team *team)
{
    const Shape *space = &draft->kernel->space;
    const int64_t tiles = ceil_div(from_last(space, 1), 64), heads = shape_span(space, 0, space->rank - 2);
    Team teams[] = {FOUR, THREE, TWO_TWICE, ONE_TWICE};
    const int first = tiles == 1 || heads * tiles <= 2L * draft->gpu->multiprocessors ? 3
                      : tiles == 2                                                    ? 2
                                   : round_up(tiles, 3) < round_up(tiles, 4);
    *team = largest_head > 64 ? TWO : teams[(first + variant) % COUNT_OF(teams)];
    team->most_keys = largest_head > 192 ? 32 : largest_head > 128 ? 48 : team->most_keys;
    return variant < (largest_head > 64 ? 2 : 2 * COUNT_OF(teams));
}

/* The second round of variants has the longest steps, which will do for any length. */
static bool shape_for_hopper(Draft *draft, int variant, int64_t depth, int64_t width, TileSource *tiles)
{
    enum { MOST_STAGES = 4, MOST_SHARED = 227 << 10, SPARE = 2 << 10 };
    static const char *const names[] = {"query_map", "key_map", "value_map"};
    const Kernel *kernel = draft->kernel;
    const DType type = kernel->operands[QUERIES].type;
    Team team;
    if (!choose_team(draft, max_i64(depth, width), variant, &team))
        return false;
    const bool is_general = variant >= (max_i64(depth, width) > 64 ? 1 : 4);
    const int64_t size = dtype_size(type), keys = is_general ? team.most_keys : even_keys(kernel, team.most_keys);
    const int64_t row = depth * size <= 32 ? 32 : depth * size <= 64 ? 64 : 128, panels = ceil_div(depth * size, row);
    const int64_t values = round_up(keys, 16), queries = 64L * team.groups, query_bytes = 2 * panels * queries * row;
    const int64_t stage_bytes =
        panels * round_up(keys * row, 1024) + ceil_div(width, 64) * values * (size == 1 ? 192 : 128);
    const int64_t stages = min_i64(MOST_STAGES, (MOST_SHARED / team.together - SPARE - query_bytes) / stage_bytes);
    draft->template = "hopper_attention.cu";
    draft->tactic = arena_format(draft->arena, "wgmma %dx%d", (int)queries, (int)keys);
    draft->threads = 128 * (team.groups + 1);
    draft->shared_bytes = (int)(query_bytes + stages * stage_bytes + SPARE / 2);
    define(draft, "ROW", row);
    define(draft, "STAGES", stages);
    define(draft, "REGISTERS", team.registers);
    define_mma(draft, type, (int)keys);
    for (int which = QUERIES; which <= VALUES; which++) {
        tiles[which].box_bytes = which == VALUES ? 64 * size : row;
        tiles[which].box_rows = which == QUERIES ? queries : which == KEYS ? keys : values;
        add_tiles(draft, names[which], kernel->operands[which].buffer, kernel->operands[which].access.offset,
                  tiles[which]);
    }
    add_extent(draft, "inner_batches", inner_batches(kernel));
    share_out(draft, queries, keys, team.together);
    return true;
}

static bool shape_for_tensor_cores(Draft *draft, int variant, int64_t depth, int64_t width)
{
    TileSource tiles[3];
    bool has_tiles = draft->gpu->is_hopper;
    for (int which = QUERIES; has_tiles && which <= VALUES; which++)
        has_tiles = find_tiles(draft->kernel, which, &tiles[which]);
    return has_tiles ? shape_for_hopper(draft, variant, depth, width, tiles)
                     : shape_for_ampere(draft, variant, depth, width);
}

/* ---- The kernel ---- */

static bool shape_plainly(Draft *draft, int variant, int64_t depth, int64_t width)
{
    const Shape *space = &draft->kernel->space;
    const int64_t tiles = ceil_div(from_last(space, 1), PLAIN_QUERIES);
    draft->template = "plain_attention.cu";
    draft->threads = 128;
    draft->shared_bytes = (int)((PLAIN_QUERIES + PLAIN_KEYS) * (max_i64(depth, width) | 1) * sizeof(float));
    draft->blocks = shape_span(space, 0, space->rank - 2) * tiles;
    add_extent(draft, "query_tiles", tiles);
    write_epilogue(draft, 1, 0);
    return variant == 0;
}

bool write_attention(Draft *draft, int variant)
{
    const Kernel *kernel = draft->kernel;
    const Shape *keys = &kernel->operands[KEYS].shape;
    const int64_t depth = from_last(keys, 0), width = from_last(&kernel->space, 0);
    /* Other GPUs may have only 99 KB of shared memory. */
    const bool has_tensor_cores = (draft->gpu->is_hopper || max_i64(depth, width) <= 128) &&
                                  uses_tensor_cores(draft->plan, kernel, draft->gpu->route);
    /* What fits one plain tile would leave nearly all of a tensor-core tile empty. */
    const bool is_tiny = from_last(&kernel->space, 1) <= PLAIN_QUERIES && from_last(keys, 1) <= PLAIN_KEYS;
    const bool is_plain = !has_tensor_cores || (is_tiny && variant == 0);
    if (!(is_plain ? shape_plainly(draft, variant, depth, width)
                   : shape_for_tensor_cores(draft, variant - is_tiny, depth, width)))
        return false;
    define_type(draft, "In", kernel->operands[QUERIES].type);
    define(draft, "DEPTH", depth);
    define(draft, "WIDTH", width);
    define(draft, "NAN_ROWS_ARE_ZERO", kernel->attr.attention.nan_rows_are_zero);
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    add_index(draft, "queries", from_last(&kernel->space, 1));
    add_index(draft, "keys", from_last(keys, 1));
    add_number(draft, "scale", KILN_F32, (Scalar){.real = kernel->attr.attention.scale});
    emit_rows(draft, QUERIES, "query");
    emit_rows(draft, KEYS, "key");
    emit_rows(draft, VALUES, "value");
    emit_masks(draft);
    return true;
}
