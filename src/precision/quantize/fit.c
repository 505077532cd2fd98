#include "precision/quantize/fit.h"

#include <dnnl.h>
#include <math.h>
#include <stdlib.h>

#include "base/resources.h"
#include "base/vector.h"

/* ---- Gathering ---- */

Moments moments_create(Arena *arena, int64_t depth, int64_t width, bool has_bias)
{
    return (Moments){depth,
                     width,
                     .xx = NEW_ARRAY(arena, float, depth *depth),
                     .yx = NEW_ARRAY(arena, float, width *depth),
                     .x = NEW_ARRAY(arena, double, depth),
                     .y = NEW_ARRAY(arena, double, width),
                     .centres = NEW_ARRAY(arena, float, depth + width),
                     .has_bias = has_bias};
}

static void centre(const Moments *moments, float *rows, int64_t count, int64_t length, float *centres, double *sums)
{
    if (!moments->count)
        for (int64_t row = 0; row < count; row++)
            for (int64_t i = 0; i < length; i++)
                centres[i] += rows[row * length + i] / (float)count;
    for (int64_t row = 0; row < count; row++)
        for (int64_t i = 0; i < length; i++)
            sums[i] += rows[row * length + i] -= centres[i];
}

void moments_add(Moments *moments, float *x, float *y, int64_t count)
{
    const int64_t depth = moments->depth, width = moments->width;
    if (moments->has_bias) {
        centre(moments, x, count, depth, moments->centres, moments->x);
        centre(moments, y, count, width, moments->centres + depth, moments->y);
    }
    if (dnnl_sgemm('T', 'N', depth, depth, count, 1, x, depth, x, depth, 1, moments->xx, depth) ||
        dnnl_sgemm('T', 'N', width, depth, count, 1, y, width, x, depth, 1, moments->yx, depth))
        raise_error(KILN_NO_MEMORY, "oneDNN could not multiply a layer's examples");
    moments->count += count;
}

/* ---- Solving ---- */

VECTORISED static double dot(const double *a, const double *b, int64_t count)
{
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

VECTORISED static void add_multiple(double *to, const double *from, double factor, int64_t count)
{
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        to[i] += factor * from[i];
}

typedef struct Input {
    int64_t index;
    double energy;
} Input;

/* The inputs' covariance, damped, is lower * lower^T. The strongest inputs come last, and are rounded first. */
typedef struct System {
    int64_t depth;
    Input *inputs;
    double *lower, *damping;
} System;

static int compare_inputs(const void *a, const void *b)
{
    const Input *left = a, *right = b;
    return left->energy == right->energy ? (int)(left->index - right->index)
                                         : (left->energy > right->energy) - (left->energy < right->energy);
}

static double covariance(const Moments *moments, int64_t i, int64_t j)
{
    return moments->xx[i * moments->depth + j] - moments->x[i] * moments->x[j] / (double)moments->count;
}

/* The damping draws the weights towards what they were, the more so the fewer the examples. Those of one sample,
 * such as its pixels, are much alike, so the samples count too. */
static bool factorise(Arena *arena, const Moments *moments, int64_t sample_count, System *system)
{
    const int64_t depth = moments->depth;
    *system = (System){depth, NEW_ARRAY(arena, Input, depth), NEW_ARRAY(arena, double, depth *depth),
                       NEW_ARRAY(arena, double, depth)};
    double mean = 0;
    for (int64_t i = 0; i < depth; i++) {
        system->inputs[i] = (Input){i, fmax(0, covariance(moments, i, i))};
        mean += covariance(moments, i, i) / (double)depth;
    }
    if (!(mean > 0 && isfinite(mean)))
        return false;
    qsort(system->inputs, depth, sizeof(Input), compare_inputs);
    const double share = 0.002 + 0.5 * (double)depth / (double)moments->count + 2 / (double)sample_count;
    for (int64_t j = 0; j < depth; j++) {
        const int64_t own = system->inputs[j].index;
        double *row = system->lower + j * depth;
        system->damping[j] = share * (system->inputs[j].energy + 0.5 * mean);
        row[j] = sqrt(system->inputs[j].energy + system->damping[j] - dot(row, row, j));
        if (!(row[j] > 0))
            return false;
#pragma omp parallel for if (with_threads((depth - j) * j > 1 << 16))
        for (int64_t i = j + 1; i < depth; i++)
            system->lower[i * depth + j] =
                (covariance(moments, system->inputs[i].index, own) - dot(system->lower + i * depth, row, j)) / row[j];
    }
    return true;
}

static double rounded(double value, double scale, DType codes)
{
    if (!codes)
        return value;
    if (codes == KILN_I8)
        return scale * fmax(-INT8_MAX, fmin(INT8_MAX, rint(value / scale)));
    const double code = fmax(-dtype_highest(codes), fmin(dtype_highest(codes), value / scale));
    const double step = ldexp(1, (code == 0 || ilogb(code) < -6 ? -6 : ilogb(code)) - 3);
    return scale * step * rint(code / step);
}

/* Solves lower^T w = target from the last weight back, rounding each. Returns the squared error that this adds. */
static double substitute_back(const System *system, const double *target, double scale, DType codes, double *weights)
{
    double error = 0;
    for (int64_t i = 0; i < system->depth; i++)
        weights[i] = target[i];
    for (int64_t i = system->depth - 1; i >= 0; i--) {
        const double *row = system->lower + i * system->depth, exact = weights[i] / row[i];
        weights[i] = rounded(exact, scale, codes);
        error += pow((weights[i] - exact) * row[i], 2);
        add_multiple(weights, row, -weights[i], i);
    }
    return error;
}

static double in_type(double value, DType type)
{
    Tensor tensor = {type, .data = &(double){0}};
    tensor_set(&tensor, 0, value);
    return tensor_get(&tensor, 0);
}

static double best_scale(const System *system, const Fit *fit, int64_t row, const double *target, double *weights)
{
    static const double shares[] = {1, 0.96, 0.9};
    double best = fit->scales[row], least = INFINITY, largest = 0;
    substitute_back(system, target, 1, KILN_NO_TYPE, weights);
    for (int64_t i = 0; i < system->depth; i++)
        largest = fmax(largest, fabs(weights[i]));
    for (int i = 0; i < (int)(sizeof shares / sizeof *shares); i++) {
        const double scale = in_type(shares[i] * largest / dtype_highest(fit->codes), fit->scale_type);
        const double error = scale > 1e-30 ? substitute_back(system, target, scale, fit->codes, weights) : INFINITY;
        best = error < least ? scale : best;
        least = fmin(error, least);
    }
    return best;
}

static void fit_row(const System *system, const Moments *moments, const Fit *fit, int64_t row, double *room)
{
    const int64_t depth = system->depth;
    const double count = (double)moments->count;
    double *target = room, *weights = room + depth;
    for (int64_t i = 0; i < depth; i++) {
        const int64_t at = system->inputs[i].index;
        const double wanted = moments->yx[row * depth + at] - moments->y[row] * moments->x[at] / count +
                              system->damping[i] * fit->weights[row * depth + at];
        target[i] = (wanted - dot(system->lower + i * depth, target, i)) / system->lower[i * depth + i];
    }
    if (fit->codes && !fit->has_one_scale)
        fit->scales[row] = (float)best_scale(system, fit, row, target, weights);
    substitute_back(system, target, fit->codes ? fit->scales[row] : 1, fit->codes, weights);
    double bias = moments->centres[depth + row] + moments->y[row] / count;
    for (int64_t i = 0; i < depth; i++) {
        const int64_t at = system->inputs[i].index;
        fit->weights[row * depth + at] = (float)weights[i];
        bias -= weights[i] * (moments->centres[at] + moments->x[at] / count);
    }
    fit->biases[row] = (float)bias;
}

bool fit_layer(Arena *arena, const Moments *moments, const Fit *fit)
{
    Arena *scratch = arena_create(arena);
    System system;
    bool is_finite = moments->count > 0;
    for (int64_t i = 0; i < moments->width * moments->depth; i++)
        is_finite &= isfinite(moments->yx[i]) != 0;
    const bool is_solved = is_finite && factorise(scratch, moments, fit->sample_count, &system);
    double *room = NEW_ARRAY(scratch, double, 2 * moments->depth * moments->width);
#pragma omp parallel for if (with_threads(moments->width > 1))
    for (int64_t row = 0; row < (is_solved ? moments->width : 0); row++)
        fit_row(&system, moments, fit, row, room + 2 * moments->depth * row);
    arena_destroy(scratch);
    return is_solved;
}
