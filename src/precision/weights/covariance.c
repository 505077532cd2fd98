#include "precision/weights/covariance.h"

#include <dnnl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/vector.h"

static void require_success(dnnl_status_t status)
{
    if (status != dnnl_success)
        raise_error(KILN_NO_MEMORY, "oneDNN could not multiply a layer's examples");
}

/* ---- Gathering ---- */

Covariance covariance_create(Arena *arena, int64_t depth)
{
    const int64_t size = depth * depth;
    return (Covariance){depth, .sums = NEW_ARRAY(arena, float, size)};
}

static bool are_finite(const float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return false;
    return true;
}

void covariance_add(Arena *arena, Covariance *covariance, const float *rows, int64_t count)
{
    enum { BAND = 256 };
    const int64_t depth = covariance->depth, size = count * depth;
    Arena *scratch = arena_create(arena);
    float *kept = NEW_ARRAY(scratch, float, size);
    int64_t kept_count = 0;
    for (const float *row = rows; row < rows + size; row += depth)
        if (are_finite(row, depth))
            memcpy(kept + depth * kept_count++, row, depth * sizeof(float));
    if (kept_count) {
        for (int64_t first = 0; first < depth; first += BAND) {
            const int64_t end = min_i64(first + BAND, depth);
            require_success(dnnl_sgemm('T', 'N', end - first, end, kept_count, 1, kept + first, depth, kept, depth, 1,
                                       covariance->sums + first * depth, depth));
        }
    }
    covariance->count += kept_count;
    arena_destroy(scratch);
}

/* ---- The order ---- */

typedef struct RankedInput {
    int64_t index;
    double energy;
} RankedInput;

static int compare_ranked_inputs(const void *a, const void *b)
{
    const RankedInput *left = a, *right = b;
    if (left->energy == right->energy)
        return (left->index > right->index) - (left->index < right->index);
    return left->energy > right->energy ? 1 : -1;
}

/* From the weakest to the strongest. */
static RankedInput *ranked_inputs(Arena *arena, const Covariance *covariance, int64_t first, int64_t count)
{
    RankedInput *inputs = NEW_ARRAY(arena, RankedInput, count);
    for (int64_t i = 0; i < count; i++)
        inputs[i] = (RankedInput){first + i, covariance->sums[(first + i) * (covariance->depth + 1)]};
    qsort(inputs, count, sizeof *inputs, compare_ranked_inputs);
    return inputs;
}

/* A block stays together, so that its scale can be chosen when its turn comes. It ranks as its strongest input. */
static void choose_order(Arena *arena, const Covariance *covariance, int64_t block_size, Feedback *feedback)
{
    const int64_t depth = covariance->depth;
    RankedInput *blocks = NEW_ARRAY(arena, RankedInput, feedback->block_count);
    for (int64_t i = 0; i < depth; i++) {
        RankedInput *block = &blocks[i / block_size];
        *block = (RankedInput){i / block_size, fmax(block->energy, covariance->sums[i * (depth + 1)])};
    }
    qsort(blocks, feedback->block_count, sizeof *blocks, compare_ranked_inputs);
    int64_t place = 0;
    for (int64_t i = 0; i < feedback->block_count; i++) {
        const int64_t first = blocks[i].index * block_size, count = min_i64(block_size, depth - first);
        const RankedInput *inputs = ranked_inputs(arena, covariance, first, count);
        feedback->blocks[i] = (InputBlock){blocks[i].index, place, count};
        for (int64_t j = 0; j < count; j++)
            feedback->inputs[place++] = inputs[j].index;
    }
}

/* ---- The feedback ---- */

/* A few inputs of a language model are thousands of times the rest, so their mean would say little. Inputs that were
 * always zero are left out. Zero if all were. */
static double median_energy(Arena *arena, const Covariance *covariance)
{
    const RankedInput *inputs = ranked_inputs(arena, covariance, 0, covariance->depth);
    for (int64_t first = 0; first < covariance->depth; first++)
        if (inputs[first].energy > 0)
            return inputs[(first + covariance->depth) / 2].energy;
    return 0;
}

VECTORISED static float dot_product(const float *a, const float *b, int64_t count)
{
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Cholesky's, in place in the lower triangle, a panel of columns at a time. */
static bool factorise_in_place(float *matrix, int64_t depth)
{
    enum { PANEL = 64 };
    for (int64_t first = 0; first < depth; first += PANEL) {
        const int64_t end = min_i64(first + PANEL, depth);
        float *rows = matrix + first * depth;
        if (first)
            require_success(dnnl_sgemm('N', 'T', depth - first, end - first, first, -1, rows, depth, rows, depth, 1,
                                       rows + first, depth));
        for (int64_t i = first; i < depth; i++) {
            float *row = matrix + i * depth;
            for (int64_t j = first; j < min_i64(end, i + 1); j++) {
                const float *pivot_row = matrix + j * depth;
                const float rest = row[j] - dot_product(row + first, pivot_row + first, j - first);
                if (i == j && !(rest > 0))
                    return false;
                row[j] = i == j ? sqrtf(rest) : rest / pivot_row[j];
            }
        }
    }
    return true;
}

/* The damping distrusts what the examples say of pairs of inputs, the more so the fewer they are. Less of it does
 * better on data just like the examples, and worse on any other. */
static void fill_damped(const Covariance *covariance, double usual_energy, const Feedback *feedback)
{
    const int64_t depth = covariance->depth;
    const double damping = 0.01 + (double)depth / (double)covariance->count;
    for (int64_t i = 0; i < depth; i++) {
        float *row = feedback->shares + i * depth;
        for (int64_t j = 0; j <= i; j++) {
            const int64_t a = feedback->inputs[i], b = feedback->inputs[j];
            row[j] = (float)(covariance->sums[max_i64(a, b) * depth + min_i64(a, b)] / usual_energy);
        }
        row[i] += (float)(damping * (row[i] + 1));
    }
}

bool feedback_create(Arena *arena, const Covariance *covariance, int64_t block_size, Feedback *feedback)
{
    const int64_t depth = covariance->depth, size = depth * depth, block_count = ceil_div(depth, block_size);
    if (!are_finite(covariance->sums, size))
        return false;
    const double usual_energy = median_energy(arena, covariance);
    if (usual_energy == 0)
        return false;
    *feedback = (Feedback){depth,
                           block_count,
                           NEW_ARRAY(arena, InputBlock, block_count),
                           NEW_ARRAY(arena, int64_t, depth),
                           NEW_ARRAY(arena, float, size),
                           NEW_ARRAY(arena, float, depth)};
    choose_order(arena, covariance, block_size, feedback);
    fill_damped(covariance, usual_energy, feedback);
    if (!factorise_in_place(feedback->shares, depth))
        return false;
    float *diagonal = NEW_ARRAY(arena, float, depth);
    for (int64_t i = 0; i < depth; i++) {
        float *row = feedback->shares + i * depth;
        diagonal[i] = row[i];
        feedback->costs[i] = row[i] * row[i];
        for (int64_t j = 0; j < i; j++)
            row[j] /= diagonal[j];
    }
    return are_finite(feedback->costs, depth);
}
