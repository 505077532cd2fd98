#include "precision/weights/rounding.h"

#include <dnnl.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/resources.h"
#include "base/vector.h"

enum { LANES = 32 }; /* outputs that are rounded side by side */

static RoundedWeights create_rounded(Arena *arena, const Shape *shape, const BlockFormat *format)
{
    const Shape blocks = SHAPE(ceil_div(shape->dims[0], format->block_size), shape->dims[1]);
    return (RoundedWeights){tensor_create(arena, format->codes, shape), tensor_create(arena, KILN_F32, &blocks)};
}

/* Brings up to LANES scales to the nearest that their type has. A block of zeros can have any. */
static void make_storable(float *scales, int64_t count, DType type)
{
    const float least = type == KILN_F16 ? 0x1p-24F : 1e-30F, most = (float)dtype_highest(type);
    float stored[LANES];
    for (int64_t i = 0; i < count; i++) {
        scales[i] = scales[i] > least ? scales[i] : least;
        scales[i] = scales[i] < most ? scales[i] : most;
    }
    dtype_convert(stored, type, scales, KILN_F32, count, false);
    dtype_convert(scales, KILN_F32, stored, type, count, false);
}

/* Adding the large number rounds to even, in a way that the compiler can vectorise. */
INLINED float nearest_code(float steps, float lowest, float highest)
{
    const float large = 0x1.8p23F;
    const float code = (steps + large) - large;
    const float above = code > lowest ? code : lowest;
    return above < highest ? above : highest;
}

RoundedWeights round_plainly(Arena *arena, const Tensor *weights, const BlockFormat *format)
{
    const int64_t depth = weights->shape.dims[0], width = weights->shape.dims[1];
    const float highest = (float)dtype_highest(format->codes), *values = weights->data;
    const RoundedWeights rounded = create_rounded(arena, &weights->shape, format);
    int8_t *codes = rounded.codes.data;
    for (int64_t first = 0; first < depth; first += format->block_size) {
        const int64_t end = min_i64(first + format->block_size, depth);
        float *scales = (float *)rounded.scales.data + first / format->block_size * width;
        for (int64_t i = first; i < end; i++)
            for (int64_t j = 0; j < width; j++)
                scales[j] = fmaxf(scales[j], fabsf(values[i * width + j]) / highest);
        for (int64_t j = 0; j < width; j += LANES)
            make_storable(scales + j, min_i64(LANES, width - j), format->scale_type);
        for (int64_t i = first; i < end; i++)
            for (int64_t j = 0; j < width; j++)
                codes[i * width + j] = (int8_t)nearest_code(values[i * width + j] / scales[j], -highest, highest);
    }
    return rounded;
}

/* ---- With feedback ---- */

typedef float Lanes[LANES];

/* One block of LANES outputs. Each array has a row for each of the block's places. */
typedef struct Tile {
    const Feedback *feedback;
    const InputBlock *block;
    const BlockFormat *format;
    Lanes *weights;
    Lanes *targets; /* the weights, with what earlier blocks have passed on */
    Lanes *codes, *errors;
} Tile;

/* Fills in the codes and the errors, and gives what they cost. */
VECTORISED static void round_tile(const Tile *tile, const float *scales, float *costs)
{
    const Feedback *feedback = tile->feedback;
    const int64_t first = tile->block->first, count = tile->block->count;
    const float lowest = (float)dtype_lowest(tile->format->codes), highest = (float)dtype_highest(tile->format->codes);
    Lanes inverses, sums = {0};
    for (int lane = 0; lane < LANES; lane++)
        inverses[lane] = 1 / scales[lane];
    for (int64_t i = count - 1; i >= 0; i--) {
        Lanes target;
        memcpy(target, tile->targets[i], sizeof target);
        for (int64_t j = count - 1; j > i; j--) {
            const float share = feedback->shares[(first + j) * feedback->depth + first + i];
#pragma GCC unroll 32
            for (int lane = 0; lane < LANES; lane++)
                target[lane] += share * tile->errors[j][lane];
        }
        const float cost = feedback->costs[first + i], *weights = tile->weights[i];
        float *codes = tile->codes[i], *errors = tile->errors[i];
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            codes[lane] = nearest_code(target[lane] * inverses[lane], lowest, highest);
            const float value = codes[lane] * scales[lane], miss = target[lane] - value;
            errors[lane] = weights[lane] - value;
            sums[lane] += cost * miss * miss;
        }
    }
    memcpy(costs, sums, sizeof sums);
}

/* The least scales that clip nothing. */
static void find_covering_scales(const Tile *tile, float *scales)
{
    const float down = 1 / (float)dtype_lowest(tile->format->codes), up = 1 / (float)dtype_highest(tile->format->codes);
    memset(scales, 0, sizeof(Lanes));
    for (int64_t i = 0; i < tile->block->count; i++) {
        for (int lane = 0; lane < LANES; lane++) {
            const float target = tile->targets[i][lane], scale = target * (target < 0 ? down : up);
            scales[lane] = scale > scales[lane] ? scale : scales[lane];
        }
    }
}

/* The scales tried run from a little above the covering one to one that clips by a few steps. */
static void round_with_best_scales(const Tile *tile, float *best)
{
    const bool is_coarse = tile->format->codes == KILN_I4;
    const int trials = is_coarse ? 24 : 4;
    const float largest = is_coarse ? 1.09F : 1.012F, step = is_coarse ? 0.015F : 0.004F;
    Lanes covering, scales, costs, least;
    find_covering_scales(tile, covering);
    for (int trial = 0; trial < trials; trial++) {
        for (int lane = 0; lane < LANES; lane++)
            scales[lane] = covering[lane] * (largest - step * (float)trial);
        make_storable(scales, LANES, tile->format->scale_type);
        round_tile(tile, scales, costs);
        for (int lane = 0; lane < LANES; lane++) {
            if (trial == 0 || costs[lane] < least[lane]) {
                least[lane] = costs[lane];
                best[lane] = scales[lane];
            }
        }
    }
    round_tile(tile, best, costs);
}

typedef struct Sweep {
    const Tensor *weights;
    const BlockFormat *format;
    const Feedback *feedback;
    RoundedWeights rounded;
    float *errors;    /* [depth, width], by place */
    float *passed_on; /* [block_size, width]: to the block in hand */
    Lanes *room;      /* four arrays for each tile of it */
} Sweep;

static void round_outputs(const Sweep *sweep, const InputBlock *block, int64_t column)
{
    const int64_t width = sweep->weights->shape.dims[1], lanes = min_i64(LANES, width - column), count = block->count;
    const int64_t *inputs = sweep->feedback->inputs + block->first;
    Lanes *room = sweep->room + column / LANES * 4 * count, scales;
    const Tile tile = {sweep->feedback, block, sweep->format, room, room + count, room + 2 * count, room + 3 * count};
    memset(room, 0, 2 * count * sizeof(Lanes));
    for (int64_t i = 0; i < count; i++) {
        for (int64_t lane = 0; lane < lanes; lane++) {
            tile.weights[i][lane] = ((const float *)sweep->weights->data)[inputs[i] * width + column + lane];
            tile.targets[i][lane] = tile.weights[i][lane] + sweep->passed_on[i * width + column + lane];
        }
    }
    round_with_best_scales(&tile, scales);
    memcpy((float *)sweep->rounded.scales.data + block->index * width + column, scales, lanes * sizeof(float));
    for (int64_t i = 0; i < count; i++) {
        memcpy(sweep->errors + (block->first + i) * width + column, tile.errors[i], lanes * sizeof(float));
        for (int64_t lane = 0; lane < lanes; lane++)
            ((int8_t *)sweep->rounded.codes.data)[inputs[i] * width + column + lane] = (int8_t)tile.codes[i][lane];
    }
}

RoundedWeights round_with_feedback(Arena *arena, const Tensor *weights, const BlockFormat *format,
                                   const Feedback *feedback)
{
    const int64_t depth = weights->shape.dims[0], width = weights->shape.dims[1];
    const int64_t block_rows = min_i64(format->block_size, depth), block_floats = block_rows * width;
    Arena *scratch = arena_create(arena);
    const Sweep sweep = {weights,
                         format,
                         feedback,
                         create_rounded(arena, &weights->shape, format),
                         NEW_ARRAY(scratch, float, shape_count(&weights->shape)),
                         NEW_ARRAY(scratch, float, block_floats),
                         NEW_ARRAY(scratch, Lanes, 4 * block_rows * ceil_div(width, LANES))};
    for (int64_t i = feedback->block_count - 1; i >= 0; i--) {
        const InputBlock *block = &feedback->blocks[i];
        const int64_t end = block->first + block->count;
        if (end < depth &&
            dnnl_sgemm('T', 'N', block->count, width, depth - end, 1, feedback->shares + end * depth + block->first,
                       depth, sweep.errors + end * width, width, 0, sweep.passed_on, width))
            raise_error(KILN_NO_MEMORY, "oneDNN could not pass on the errors of a layer's weights");
#pragma omp parallel for if (with_threads(width > LANES))
        for (int64_t column = 0; column < width; column += LANES)
            round_outputs(&sweep, block, column);
    }
    arena_destroy(scratch);
    return sweep.rounded;
}
