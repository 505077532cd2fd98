/* Signals here are [rows, length, parts]. Angles are reduced as integers and computed in FP64, so their size costs no
 * accuracy. */
#include "ops/fourier.h"

#include <math.h>

enum {
    LARGEST_RADIX = 64,
    LONGEST_PRIME = 256,     /* that is multiplied as it is, where it is a factor */
    MOST_DIRECT = 300 << 10, /* elements of the matrix, for a whole transform to be quicker as one product */
};

typedef struct Phases {
    Prim *cosines, *sines;
} Phases;

/* Of sign * 2 pi * turns / period. */
static Phases phases_of(Program *p, Prim *turns, int64_t period, int sign, DType type)
{
    Prim *reduced = prim_cast(p, with_integer(p, SCALAR_REM, turns, period), KILN_F64);
    Prim *angles = scale_by(p, reduced, sign * 2 * M_PI / (double)period);
    Phases phases = {prim_cast(p, prim_unary(p, SCALAR_COS, angles), type)};
    phases.sines = prim_cast(p, prim_unary(p, SCALAR_SIN, angles), type);
    return phases;
}

/* [rows, columns], each the product of its two indices. */
static Prim *index_products(Program *p, int64_t rows, int64_t columns)
{
    Prim *down = index_along(p, rows, 0, 2);
    return multiply(p, down, index_along(p, columns, 1, 2));
}

static Prim *pairs(Program *p, Prim *first, Prim *second)
{
    return stack(p, (Prim *[]){first, second}, 2, (int)first->shape.rank);
}

/* The complex product of x [..., parts] and cosines + i sines, which lack the last axis. */
static Prim *rotate(Program *p, Prim *x, Phases by)
{
    const int last = (int)x->shape.rank - 1;
    if (x->shape.dims[last] == 1)
        return multiply(p, x, pairs(p, by.cosines, by.sines));
    Prim *straight = multiply(p, x, unsqueeze(p, by.cosines, (int)by.cosines->shape.rank));
    Prim *signed_sines = pairs(p, prim_unary(p, SCALAR_NEGATE, by.sines), by.sines);
    return add(p, straight, multiply(p, reverse_axis(p, x, last), signed_sines));
}

static Prim *as_one_product(Program *p, Prim *x, int64_t length, int64_t bins, int sign)
{
    const int64_t rows = x->shape.dims[0], n = x->shape.dims[1], parts = x->shape.dims[2];
    const Phases phases = phases_of(p, index_products(p, n, bins), length, sign, x->type);
    Prim *by_part[2] = {pairs(p, phases.cosines, phases.sines)};
    by_part[1] = pairs(p, prim_unary(p, SCALAR_NEGATE, phases.sines), phases.cosines);
    Prim *matrix = reshape_to(p, stack(p, by_part, (int)parts, 1), SHAPE(n * parts, bins * 2));
    Prim *sums = matrix_product(p, reshape_to(p, x, SHAPE(rows, n * parts)), matrix, x->type);
    return reshape_to(p, sums, SHAPE(rows, bins, 2));
}

static Prim *padded_to(Program *p, Prim *x, int64_t length)
{
    return pad_axis(p, x, 1, 0, length - x->shape.dims[1], prim_number(p, x->type, 0));
}

/* The factor that comes nearest to the fewest stages, all alike. It is 1 if there is no small one. */
static int64_t choose_radix(int64_t length)
{
    const double bits = log2((double)length), ideal = bits / ceil(bits / log2(LARGEST_RADIX));
    int64_t best = 1;
    for (int64_t radix = 2; radix <= LARGEST_RADIX; radix++) {
        const bool is_nearer = best == 1 || fabs(log2((double)radix) - ideal) <= fabs(log2((double)best) - ideal);
        if (length % radix == 0 && is_nearer)
            best = radix;
    }
    return best;
}

static Prim *transform(Program *p, Prim *x, int sign);

/* Cooley and Tukey: the signal is a matrix, whose columns are transformed, then rotated, and then its rows. */
static Prim *by_factors(Program *p, Prim *x, int64_t radix, int sign)
{
    const int64_t rows = x->shape.dims[0], length = x->shape.dims[1], parts = x->shape.dims[2], rest = length / radix;
    Prim *columns = prim_move_axis(p, reshape_to(p, x, SHAPE(rows, radix, rest, parts)), 1, 2);
    Prim *y = as_one_product(p, reshape_to(p, columns, SHAPE(rows * rest, radix, parts)), radix, radix, sign);
    y = prim_move_axis(p, reshape_to(p, y, SHAPE(rows, rest, radix, 2)), 1, 2);
    y = rotate(p, y, phases_of(p, index_products(p, radix, rest), length, sign, x->type));
    y = transform(p, reshape_to(p, y, SHAPE(rows * radix, rest, 2)), sign);
    return reshape_to(p, prim_move_axis(p, reshape_to(p, y, SHAPE(rows, radix, rest, 2)), 1, 2),
                      SHAPE(rows, length, 2));
}

/* Bluestein: since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution with a chirp, which longer ones compute.
 */
static Prim *by_chirps(Program *p, Prim *x, int sign)
{
    const int64_t length = x->shape.dims[1];
    int64_t longer = 1;
    while (longer < 2 * length - 1)
        longer *= 2;
    Prim *index = index_along(p, longer, 0, 1);
    Prim *distance = prim_binary(p, SCALAR_MIN, index, subtract_from(p, (double)longer, index));
    Prim *squares = multiply(p, distance, distance);
    const Phases chirp = phases_of(p, prim_slice(p, squares, 0, 0, length, 1), 2 * length, sign, x->type);
    const Phases taps = phases_of(p, squares, 2 * length, -sign, KILN_F64);
    Prim *filter = transform(p, unsqueeze(p, pairs(p, taps.cosines, taps.sines), 0), -1);
    filter = prim_cast(p, scale_by(p, filter, 1 / (double)longer), x->type);
    Phases gains = {pick(p, filter, 2, 0)};
    gains.sines = pick(p, filter, 2, 1);
    Prim *spectrum = transform(p, padded_to(p, rotate(p, x, chirp), longer), -1);
    return rotate(p, prim_slice(p, transform(p, rotate(p, spectrum, gains), 1), 1, 0, length, 1), chirp);
}

static Prim *transform(Program *p, Prim *x, int sign)
{
    const int64_t length = x->shape.dims[1], radix = length > LARGEST_RADIX ? choose_radix(length) : 1;
    if (radix > 1)
        return by_factors(p, x, radix, sign);
    return length <= LONGEST_PRIME ? as_one_product(p, x, length, length, sign) : by_chirps(p, x, sign);
}

Prim *fourier(Program *p, Prim *x, int64_t length, int64_t bins, int sign)
{
    const int last = (int)x->shape.rank - 1;
    const int64_t parts = x->shape.dims[last], n = min_i64(x->shape.dims[last - 1], length);
    if ((parts != 1 && parts != 2) || length < 1)
        raise_error(KILN_BAD_MODEL, "the signal's last axis must be 1 or 2, and its length positive");
    const Shape result = checked_shape(shape_with(shape_with(x->shape, last - 1, bins), last, 2));
    x = reshape_to(p, prim_slice(p, x, last - 1, 0, n, 1), SHAPE(shape_span(&x->shape, 0, last - 1), n, parts));
    if (!shape_count(&x->shape))
        return prim_fill(p, x->type, &result, 0);
    if (n * parts <= MOST_DIRECT / (2 * bins))
        return reshape_to(p, as_one_product(p, x, length, bins, sign), result);
    return reshape_to(p, prim_slice(p, transform(p, padded_to(p, x, length), sign), 1, 0, bins, 1), result);
}
