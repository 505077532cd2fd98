/* Keeps quantized weights as packed codes on the device. A product of few rows reads those as they are. For any other,
 * they are expanded into the workspace at each run, and a gather decodes only what it picks. All three share one copy.
 */
#include "ops/algebra.h"
#include "ops/compose.h"
#include "passes/passes.h"
#include "passes/quantized_weights.h"

enum { HALF_TILE = CODE_TILE_ROWS / 2 };

/* As primitives/encoding.h lays them out. */
typedef struct PackedWeights {
    Prim *codes, *parameters; /* resident; null if the weights are better left as they are */
    Prim *factors;            /* FP32, one for each row, by which its weights are still to be multiplied; or null */
    Encoding encoding;
} PackedWeights;

/* ---- Packing ---- */

/* From [rows, blocks] to [tiles, blocks, 8, 1, 2]. */
static Prim *in_tiles(Program *p, Prim *x, int64_t tiles, int64_t blocks)
{
    Prim *zero = prim_number(p, x->type, 0);
    x = pad_axis(p, x, 1, 0, blocks - x->shape.dims[1], zero);
    x = pad_axis(p, x, 0, 0, tiles * CODE_TILE_ROWS - x->shape.dims[0], zero);
    return prim_view(p, x, &SHAPE(tiles, blocks, HALF_TILE, 1, 2),
                     &(Access){0, {CODE_TILE_ROWS * blocks, 1, blocks, 0, HALF_TILE * blocks}});
}

/* Scales can be too small for 16 bits. Divided by these, each row's largest is 64, which no code can make overflow. */
static Prim *row_factors(Program *p, Prim *scales)
{
    Prim *factors = scale_by(p, prim_reduce(p, SCALAR_MAX, prim_unary(p, SCALAR_ABS, scales), 1U << 1), 1.0 / 64);
    return prim_with_number(p, SCALAR_MAX, factors, 0x1p-126);
}

/* A few kilobytes are not worth a slower kernel, and padding can take all that short rows would save. */
static bool saves_memory(CodeFormat format, const Prim *codes, DType type)
{
    enum { FEWEST_WEIGHTS = 1 << 14 };
    const Shape packed = packed_shape(format, &codes->shape);
    const int64_t count = shape_count(&codes->shape);
    return count >= FEWEST_WEIGHTS && 4 * shape_count(&packed) * dtype_size(KILN_U32) <= 3 * count * dtype_size(type);
}

/* The last axis of `x` is the depth. */
static PackedWeights pack(Rewriter *r, Prim *x)
{
    Program *p = r->p;
    const int64_t depth = from_last(&x->shape, 0);
    const QuantizedWeights found = find_quantized_weights(p, x);
    if (!found.codes || !saves_memory(found.format, found.codes, x->type))
        return (PackedWeights){0};
    const DType type = x->type == KILN_F32 ? found.scales->type : x->type;
    if (type != found.scales->type && r->rounds_every_step)
        return (PackedWeights){0};
    PackedWeights packed = {prim_resident(p, prim_pack(p, found.codes, found.format))};
    const int64_t tiles = packed.codes->shape.dims[0], padded = round_up(depth, code_tile_depth(found.format));
    packed.encoding =
        (Encoding){found.format, code_offset(found.codes->type), found.block < depth ? found.block : padded};
    Prim *scales = found.scales;
    if (type != scales->type) {
        Prim *factors = row_factors(p, widen(p, scales));
        scales = prim_cast(p, divide(p, widen(p, scales), factors), type);
        packed.factors = squeeze(p, factors, 1);
    }
    const int64_t blocks = ceil_div(padded, packed.encoding.block);
    packed.parameters = in_tiles(p, scales, tiles, blocks);
    if (found.zero_points) {
        Prim *zero_points = shift_by(p, prim_cast(p, found.zero_points, type), packed.encoding.zero_point);
        packed.parameters =
            prim_concat(p, (Prim *[]){packed.parameters, in_tiles(p, zero_points, tiles, blocks)}, 2, 3);
    }
    packed.parameters = prim_resident(p, packed.parameters);
    return packed;
}

/* ---- Decoding with maps ---- */

static Prim *code_shifts(Program *p, CodeFormat format)
{
    uint32_t shifts[8];
    for (int i = 0; i < codes_in_word(format); i++)
        shifts[i] = code_shift(format, i);
    return prim_constant(p, &(Tensor){KILN_U32, SHAPE(codes_in_word(format)), shifts});
}

static Prim *look_up(Program *p, Prim *table, Prim *indices)
{
    return prim_gather(p, table, indices, &indices->shape, &(Access){0});
}

/* In FP32. */
static Prim *code_values(Program *p, CodeFormat format, Prim *codes)
{
    static const float fp4[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    if (format == CODES_E2M1)
        return look_up(p, prim_constant(p, &(Tensor){KILN_F32, SHAPE(COUNT_OF(fp4)), (void *)fp4}),
                       prim_cast(p, codes, KILN_I64));
    if (format == CODES_E4M3)
        codes = prim_cast_by(p, SCALAR_BIT_CAST, prim_cast(p, codes, KILN_U8), KILN_E4M3);
    return prim_cast(p, codes, KILN_F32);
}

static Prim *codes_at(Program *p, CodeFormat format, Prim *words, Prim *shifts)
{
    return with_integer(p, SCALAR_AND, prim_binary(p, SCALAR_SHIFT_RIGHT, words, shifts), (1 << code_bits(format)) - 1);
}

/* Each code's scale is the parameter that `offsets` and `access` gather. */
static Prim *decode(Program *p, const PackedWeights *weights, Prim *codes, Prim *offsets, Access access)
{
    const CodeFormat format = weights->encoding.format;
    Prim *values = code_values(p, format, codes), *parameters = weights->parameters;
    Prim *scales = widen(p, prim_gather(p, parameters, offsets, &codes->shape, &access));
    if (from_last(&parameters->shape, 1) == 2) {
        access.offset += 2;
        values = subtract(p, values, widen(p, prim_gather(p, parameters, offsets, &codes->shape, &access)));
    } else {
        values = shift_by(p, values, -weights->encoding.zero_point);
    }
    return prim_cast_by(p, SCALAR_CAST_STRICT, multiply(p, values, scales), parameters->type);
}

/* [padded rows, padded depth]. */
static Prim *expand(Program *p, const PackedWeights *weights)
{
    const Encoding *encoding = &weights->encoding;
    const Shape *codes = &weights->codes->shape, *parameters = &weights->parameters->shape;
    const int64_t tiles = codes->dims[0], steps = codes->dims[1], in_word = codes_in_word(encoding->format);
    const int64_t tile_words = shape_span(codes, 2, 4), of_block = shape_span(parameters, 2, 5);
    const Shape space = SHAPE(tiles, 2, HALF_TILE, steps, CODE_TILE_WORDS, in_word);
    Prim *words = prim_view(p, weights->codes, &space,
                            &(Access){0, {steps * tile_words, tile_words / 2, CODE_TILE_WORDS, tile_words, 1}});
    const int64_t depth = steps * CODE_TILE_WORDS * in_word;
    Prim *places = reshape_to(p, prim_iota(p, &SHAPE(depth), 0), SHAPE(steps, CODE_TILE_WORDS, in_word));
    if (encoding->block % in_word == 0) /* so a word has one scale */
        places = prim_slice(p, places, 2, 0, 1, 1);
    Prim *offsets = with_integer(p, SCALAR_MUL, with_integer(p, SCALAR_DIV, places, encoding->block), of_block);
    const Access of_row = {0, {shape_span(parameters, 1, 5), 1, shape_span(parameters, 3, 5)}};
    Prim *values =
        decode(p, weights, codes_at(p, encoding->format, words, code_shifts(p, encoding->format)), offsets, of_row);
    return reshape_to(p, values, SHAPE(tiles * CODE_TILE_ROWS, depth));
}

/* ---- Products ---- */

/* Whether the device's own kernels decode these weights. Otherwise maps do. */
static bool has_families_for(const Rewriter *r, DType type, const Encoding *encoding)
{
    enum { BLOCK_UNIT = 16 };
    const bool takes_type =
        type == KILN_F16 ? r->multiplies_packed_fp16 : type == KILN_BF16 && r->multiplies_packed_bf16;
    return takes_type && encoding->block % BLOCK_UNIT == 0;
}

/* With more rows, the ordinary kernels gain more than it costs to expand the weights. */
static bool has_few_rows(const Prim *product)
{
    enum { MOST_ROWS = 192 };
    return product->in[1]->shape.rank == 2 && shape_span(&product->shape, 0, product->shape.rank - 1) <= MOST_ROWS;
}

/* For each of a product's batches and columns. */
static Prim *spread_over_rows(Program *p, const Prim *product, Prim *factors)
{
    Shape shape = product->shape;
    for (int64_t axis = product->in[1]->shape.rank - 2; axis < shape.rank - 1; axis++)
        shape.dims[axis] = 1;
    return prim_reshape(p, factors, &shape);
}

static Prim *packed_product(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    Prim *a = prim->in[0], *rows = swap_last_axes(p, prim->in[1]);
    const PackedWeights weights = pack(r, rows);
    if (!weights.codes)
        return prim;
    const DType type = weights.factors ? KILN_F32 : prim->type;
    Prim *sums;
    const bool has_families = has_families_for(r, a->type, &weights.encoding);
    if (has_families && has_few_rows(prim)) {
        sums = prim_packed_matmul(p, (Prim *[]){a, weights.codes, weights.parameters}, &weights.encoding,
                                  from_last(&prim->shape, 0), type);
    } else {
        Prim *padded = has_families ? prim_unpack(p, weights.codes, weights.parameters, &weights.encoding)
                                    : prim_cast(p, expand(p, &weights), a->type);
        prim_add_origins(p, padded, &prim->origins);
        const Shape with_padded_depth = shape_with(rows->shape, (int)rows->shape.rank - 1, padded->shape.dims[1]);
        const Access access = access_dense(&with_padded_depth);
        sums = prim_matmul(p, a, swap_last_axes(p, prim_view(p, padded, &rows->shape, &access)), type);
    }
    if (weights.factors)
        sums = multiply(p, sums, spread_over_rows(p, prim, weights.factors));
    return prim_cast(p, sums, prim->type);
}

/* ---- Gathers ---- */

/* (index / divisor % extent) * stride. An extent of 0 stands for none. */
static Prim *digit(Program *p, Prim *index, int64_t divisor, int64_t extent, int64_t stride)
{
    index = with_integer(p, SCALAR_DIV, index, divisor);
    return with_integer(p, SCALAR_MUL, extent ? with_integer(p, SCALAR_REM, index, extent) : index, stride);
}

/* Whether it picks whole rows of a table, which is how Gather reads embeddings. */
static bool picks_rows(Program *p, const Prim *gather)
{
    const Prim *table = gather->in[0], *offsets = gather->in[1];
    const int last = (int)gather->shape.rank - 1;
    if (table->shape.rank != 2 || last < 0 || gather->shape.dims[last] != table->shape.dims[1])
        return false;
    Access along_row = {0};
    along_row.strides[last] = 1;
    Scalar pitch;
    const Prim *starts = under_views(offsets);
    return access_equal(&gather->attr.view, &along_row) && offsets->kind == PRIM_VIEW &&
           !offsets->attr.view.strides[last] && is_map(starts, SCALAR_MUL) &&
           prim_is_uniform(p, starts->in[1], &pitch) && pitch.integer == table->shape.dims[1];
}

static Prim *picked_rows(Program *p, const Prim *gather)
{
    Prim *starts = prim_slice(p, gather->in[1], (int)gather->shape.rank - 1, 0, 1, 1);
    return with_integer(p, SCALAR_DIV, starts, from_last(&gather->shape, 0));
}

/* As U32. `rows` and `places` are broadcast against each other. */
static Prim *gather_codes(Program *p, Prim *packed, CodeFormat format, Prim *rows, Prim *places)
{
    const int64_t in_word = codes_in_word(format);
    Prim *row_words = add(p, digit(p, rows, CODE_TILE_ROWS, 0, shape_span(&packed->shape, 1, 4)),
                          digit(p, rows, 1, CODE_TILE_ROWS, CODE_TILE_WORDS));
    Prim *place_words = add(p, digit(p, places, code_tile_depth(format), 0, shape_span(&packed->shape, 2, 4)),
                            digit(p, places, in_word, CODE_TILE_WORDS, 1));
    Prim *words = look_up(p, packed, add(p, row_words, place_words));
    return codes_at(p, format, words, look_up(p, code_shifts(p, format), digit(p, places, 1, in_word, 1)));
}

/* For a model that gathers 4-bit codes first, and dequantizes those. They would take a byte each. */
static Prim *gather_nibbles(Program *p, Prim *prim)
{
    Prim *table = prim->in[0];
    if (!saves_memory(CODES_UINT4, table, table->type))
        return prim;
    Prim *packed = prim_resident(p, prim_pack(p, table, CODES_UINT4));
    Prim *codes =
        gather_codes(p, packed, CODES_UINT4, picked_rows(p, prim), prim_iota(p, &SHAPE(table->shape.dims[1]), 0));
    return prim_cast(p, with_integer(p, SCALAR_SUB, prim_cast(p, codes, KILN_I32), code_offset(prim->type)),
                     prim->type);
}

static Prim *packed_gather(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    if (dtype_has_four_bits(prim->type))
        return gather_nibbles(p, prim);
    const PackedWeights weights = pack(r, prim->in[0]);
    if (!weights.codes)
        return prim;
    const Shape *parameters = &weights.parameters->shape;
    Prim *rows = picked_rows(p, prim), *places = prim_iota(p, &SHAPE(from_last(&prim->shape, 0)), 0);
    Prim *codes = gather_codes(p, weights.codes, weights.encoding.format, rows, places);
    Prim *in_tile = add(p, digit(p, rows, 1, HALF_TILE, shape_span(parameters, 3, 5)), digit(p, rows, HALF_TILE, 2, 1));
    Prim *row_scales = add(p, digit(p, rows, CODE_TILE_ROWS, 0, shape_span(parameters, 1, 5)), in_tile);
    Prim *scales = add(p, row_scales, digit(p, places, weights.encoding.block, 0, shape_span(parameters, 2, 5)));
    Prim *values = decode(p, &weights, codes, scales, (Access){0});
    if (weights.factors)
        values = multiply(p, widen(p, values), look_up(p, weights.factors, rows));
    return prim_cast(p, values, prim->type);
}

Prim *keep_packed(Rewriter *r, Prim *prim)
{
    if (!r->packs_weights)
        return prim;
    if (prim->kind == PRIM_MATMUL && prim->in[1]->is_constant)
        return packed_product(r, prim);
    if (prim->kind == PRIM_GATHER && prim->in[0]->is_constant && picks_rows(r->p, prim))
        return packed_gather(r, prim);
    return prim;
}
