#include "cuda/emit/attention.h"

#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/scores.h"
#include "cuda/emit/tensor_cores.h"

Attention attention_of(const Kernel *kernel)
{
    const Shape *space = &kernel->space, *keys = &kernel->operands[KEYS].shape;
    return (Attention){shape_span(space, 0, space->rank - 2),
                       from_last(space, 1),
                       from_last(keys, 1),
                       from_last(keys, 0),
                       from_last(space, 0),
                       kernel->operands[QUERIES].type};
}

bool is_attention(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_ATTENTION;
}

bool has_plain_scores(const Kernel *kernel)
{
    const AttentionForm *form = &kernel->attr.attention;
    return !form->parts && form->cap == 0 && form->scale > 0;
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

void add_attention(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const Attention attention = attention_of(kernel);
    define_type(draft, "In", attention.type);
    define(draft, "DEPTH", attention.depth);
    define(draft, "WIDTH", attention.width);
    define(draft, "NAN_ROWS_ARE_ZERO", kernel->attr.attention.nan_rows_are_zero);
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    add_index(draft, "queries", attention.queries);
    add_index(draft, "keys", attention.keys);
    emit_rows(draft, QUERIES, "query");
    emit_rows(draft, KEYS, "key");
    emit_rows(draft, VALUES, "value");
    emit_scores(draft);
}

/* ---- On tensor cores ---- */

const char *attention_refusal(const Problem *problem)
{
    const Attention attention = attention_of(problem->kernel);
    if (attention.type == KILN_F32)
        return "attention on tensor cores needs 16 bits or fewer; use --precision fp16";
    if (type_refusal(problem))
        return type_refusal(problem);
    if (attention.depth % 8 || attention.width % 8)
        return "the head size is not a multiple of 8";
    return NULL;
}

bool has_aligned_rows(const Operand *operand, int64_t elements)
{
    const int last = (int)operand->shape.rank - 1;
    bool aligned = operand->access.strides[last] == 1 && operand->access.offset % elements == 0 &&
                   operand->shape.dims[last] % elements == 0;
    for (int axis = 0; axis < last; axis++)
        aligned &= operand->access.strides[axis] >= 0 && operand->access.strides[axis] % elements == 0;
    return aligned && operand->access.strides[last - 1] < 1 << 22;
}

bool attention_wants_layout(const Problem *problem, int operand, Access *layout)
{
    *layout = access_dense(&problem->kernel->operands[operand].shape);
    return operand <= VALUES && !has_aligned_rows(&problem->kernel->operands[operand], 8);
}

int64_t even_keys(const Attention *attention, int64_t most)
{
    return min_i64(most, round_up(ceil_div(attention->keys, ceil_div(attention->keys, most)), 16));
}

double attention_microseconds(const Problem *problem, const AttentionTile *tile, double speed)
{
    const double step_clocks = 500, tile_clocks = 1400, clocks_a_mask = 0.24, set_up = 1;
    const Hardware *hardware = problem->hardware;
    const Attention a = attention_of(problem->kernel);
    const int64_t tiles = a.heads * ceil_div(a.queries, tile->queries);
    const double steps = (double)ceil_div(a.keys, tile->keys);
    const double scores = (double)(min_i64(tile->queries, round_up(a.queries, 64)) * tile->keys); /* of a step */
    const double operations_a_clock = speed * hardware->rates.fp16 / hardware->hertz / hardware->multiprocessors;
    const double a_score = 2.0 * (double)(a.depth + a.width) / operations_a_clock +
                           (has_plain_scores(problem->kernel) ? 0 : clocks_a_mask);
    const double busy = (double)ceil_div(tiles, hardware->multiprocessors) * steps * scores * a_score;
    const double waits = (double)ceil_div(tiles, (int64_t)tile->together * hardware->multiprocessors) *
                         (steps * step_clocks + tile_clocks);
    return LAUNCH_MICROSECONDS + set_up +
           overlapped(clocks_in_microseconds(problem, busy + waits), memory_microseconds(problem));
}

static bool share_a_factor(int64_t a, int64_t b)
{
    return b ? share_a_factor(b, a % b) : a > 1;
}

void add_attention_tiles(Draft *draft, const AttentionTile *tile)
{
    const Kernel *kernel = draft->kernel;
    const Attention attention = attention_of(kernel);
    const DType half = attention.type == KILN_BF16 ? KILN_BF16 : KILN_F16;
    const int64_t tiles = ceil_div(attention.queries, tile->queries), items = attention.heads * tiles;
    draft->blocks = min_i64(items, (int64_t)tile->together * draft->hardware->multiprocessors);
    /* A head's last tile may be nearly empty, and no block should get only those. */
    if (draft->blocks < items && attention.queries % tile->queries)
        while (share_a_factor(draft->blocks, tiles))
            draft->blocks--;
    define(draft, "QUERIES", tile->queries);
    define(draft, "KEYS", tile->keys);
    define(draft, "BLOCKS_TOGETHER", tile->together);
    define(draft, "HAS_MASK", !has_plain_scores(kernel));
    define_type(draft, "Half", half);
    text_format(&draft->constants, "#define HALF_KIND \"%s\"\n", mma_kind(half));
    add_index(draft, "items", items);
    add_mirror(draft, items);
    add_extent(draft, "query_tiles", tiles);
    write_epilogue(draft, 8, 0);
}
