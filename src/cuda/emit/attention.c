#include "cuda/emit/attention.h"

#include <math.h>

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

static void add_sizes(Draft *draft, int64_t tile_keys)
{
    const Kernel *kernel = draft->kernel;
    const Attention attention = attention_of(kernel);
    define_type(draft, "In", attention.type);
    define(draft, "DEPTH", attention.depth);
    define(draft, "WIDTH", attention.width);
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    add_index(draft, "queries", attention.queries);
    emit_rows(draft, QUERIES, "query");
    emit_rows(draft, KEYS, "key");
    emit_rows(draft, VALUES, "value");
    emit_scores(draft, tile_keys);
}

void add_attention(Draft *draft)
{
    add_sizes(draft, 0);
}

/* ---- On tensor cores ---- */

const char *attention_refusal(const Problem *problem)
{
    const Attention attention = attention_of(problem->kernel);
    if (attention.type == KILN_F32)
        return "it needs 16 bits or fewer; use --precision fp16";
    if (type_refusal(problem))
        return type_refusal(problem);
    if (attention.depth % 8 || attention.width % 8 || max_i64(attention.depth, attention.width) > 256)
        return "the head size is not a multiple of 8, up to 256";
    return NULL;
}

static bool has_aligned_rows(const Operand *operand, int64_t elements)
{
    const int last = (int)operand->shape.rank - 1;
    const int64_t *strides = operand->access.strides;
    bool aligned = (strides[last] == 1 || operand->shape.dims[last] == 1) && operand->access.offset % elements == 0;
    for (int axis = 0; axis < last; axis++)
        aligned &= strides[axis] >= 0 && strides[axis] % elements == 0;
    return aligned && (strides[last - 1] || operand->shape.dims[last - 1] == 1) && strides[last - 1] < 1 << 21;
}

bool attention_wants_layout(const Problem *problem, int operand, Access *layout)
{
    const Operand *x = &problem->kernel->operands[operand];
    if (operand > VALUES || has_aligned_rows(x, 16 / dtype_size(x->type)))
        return false;
    const int last = (int)x->shape.rank - 1;
    Shape padded = x->shape;
    padded.dims[last] = round_up(padded.dims[last], 16 / dtype_size(x->type));
    for (int axis = 0; axis < last - 1; axis++) /* shared heads stay so */
        padded.dims[axis] = x->access.strides[axis] ? padded.dims[axis] : 1;
    *layout = access_dense(&padded);
    return true;
}

int64_t even_keys(const Attention *attention, int64_t most, int64_t unit)
{
    return min_i64(most, round_up(ceil_div(attention->keys, ceil_div(attention->keys, most)), unit));
}

DType weight_type(DType operands)
{
    return dtype_size(operands) == 1 ? KILN_F16 : operands;
}

int64_t common_divisor(int64_t a, int64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

/* Several slices are whole panels of 64 columns. */
void slice_width(const Attention *attention, int64_t most, int64_t unit, AttentionTile *tile)
{
    tile->slices = ceil_div(attention->width, most);
    tile->columns = round_up(ceil_div(attention->width, tile->slices), tile->slices > 1 ? 64 : unit);
}

bool scales_first(const Kernel *kernel)
{
    const AttentionForm *form = &kernel->attr.attention;
    return attention_part(kernel, PART_BIAS) || form->cap != 0 || !(form->scale > 0);
}

/* Whether the queries of a head may see different keys. */
static bool has_uneven_items(const Kernel *kernel)
{
    const Operand *survey = attention_part(kernel, PART_SURVEY);
    return survey && survey->access.strides[survey->shape.rank - 2];
}

/* Such a mask is taken to be causal. */
double steps_of_item(const Kernel *kernel, const AttentionTile *tile)
{
    const Attention a = attention_of(kernel);
    const double all = (double)ceil_div(a.keys, tile->keys);
    if (!has_uneven_items(kernel))
        return all;
    return fmin(all, fmax(1, (double)(a.keys + tile->queries) / 2 / (double)tile->keys));
}

double rounds_of_items(const Problem *problem, const AttentionTile *tile)
{
    const Attention a = attention_of(problem->kernel);
    const double items = (double)(a.heads * ceil_div(a.queries, tile->queries) * tile->slices);
    const double rounds = items / tile->together / problem->hardware->multiprocessors;
    return has_uneven_items(problem->kernel) ? fmax(fmin(rounds + 1, 2), rounds) : ceil(rounds);
}

/* The most heads that divide the batch evenly, and whose keys and values stay in L2 together. */
static int64_t section_heads(const Attention *a)
{
    const int64_t room = 16 << 20, head_bytes = a->keys * (a->depth + a->width) * dtype_size(a->type);
    int64_t heads = max_i64(1, min_i64(a->heads, room / head_bytes));
    while (a->heads % heads)
        heads--;
    return heads;
}

void add_attention_tiles(Draft *draft, const AttentionTile *tile, bool is_general)
{
    const Kernel *kernel = draft->kernel;
    const Attention attention = attention_of(kernel);
    const int64_t tiles = ceil_div(attention.queries, tile->queries), items = attention.heads * tiles * tile->slices;
    const int64_t section = section_heads(&attention);
    draft->blocks = min_i64(items, (int64_t)tile->together * draft->hardware->multiprocessors);
    /* A head's last tile may be nearly empty, and no block should get only those. */
    if (draft->blocks < items && attention.queries % tile->queries && !has_uneven_items(kernel))
        while (common_divisor(draft->blocks, tiles) > 1)
            draft->blocks--;
    define(draft, "QUERIES", tile->queries);
    define(draft, "KEYS", tile->keys);
    define(draft, "SLICES", tile->slices);
    define(draft, "COLUMNS", tile->columns);
    define(draft, "BLOCKS_TOGETHER", tile->together);
    define(draft, "SCALES_FIRST", scales_first(kernel));
    define(draft, "LONGEST_FIRST", has_uneven_items(kernel));
    define_type(draft, "Weight", weight_type(attention.type));
    add_index(draft, "items", items);
    add_mirror(draft, items);
    add_extent(draft, "query_tiles", tiles);
    add_extent(draft, "section_heads", section);
    add_index(draft, "last_section", attention.heads / section - 1);
    write_epilogue(draft, 8, 0);
    add_sizes(draft, is_general ? 0 : tile->keys);
}
