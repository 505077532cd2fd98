#include "cpu/shortcuts.h"

#include <math.h>

#include "base/vector.h"

/* ---- Finding them ---- */

static bool is_op(const Step *step, ScalarOp op, DType type)
{
    return step->kind == STEP_SCALAR && step->op == op && step->type == type && !step->per_row;
}

static bool is_byte(DType type)
{
    return type == KILN_I8 || type == KILN_U8;
}

/* Has `last` read the operands of saturate(round(x / divisor) + zero point), if that is what `codes` is. */
static bool read_quantizer(const Step *steps, const Step *codes, Step *last, Shortcut *shortcut)
{
    if (!is_byte(codes->type) || !is_op(codes, SCALAR_CAST_SATURATE, codes->type))
        return false;
    const Step *sum = &steps[codes->in[0]];
    const bool has_zero_point = is_op(sum, SCALAR_ADD, KILN_F32);
    const Step *rounded = has_zero_point ? &steps[sum->in[0]] : sum;
    if (!is_op(rounded, SCALAR_ROUND, KILN_F32))
        return false;
    const Step *quotient = &steps[rounded->in[0]];
    *shortcut = (Shortcut){.divides = is_op(quotient, SCALAR_DIV, KILN_F32),
                           .has_zero_point = has_zero_point,
                           .lowest = (float)dtype_lowest(codes->type),
                           .highest = (float)dtype_highest(codes->type)};
    last->in_count = 0;
    last->in[last->in_count++] = shortcut->divides ? quotient->in[0] : rounded->in[0];
    if (shortcut->divides)
        last->in[last->in_count++] = quotient->in[1];
    if (has_zero_point)
        last->in[last->in_count++] = sum->in[1];
    return true;
}

static void find_stored_codes(const Step *steps, Step *store, Shortcut *shortcut)
{
    const Step *codes = &steps[store->in[0]];
    uint8_t flipped_bits = 0;
    if (is_op(codes, SCALAR_CAST, store->type) && is_byte(steps[codes->in[0]].type))
        codes = &steps[codes->in[0]];
    if (is_op(codes, SCALAR_XOR, KILN_U8) && steps[codes->in[1]].kind == STEP_NUMBER) {
        flipped_bits = (uint8_t)steps[codes->in[1]].number.integer;
        codes = &steps[codes->in[0]];
    }
    if (read_quantizer(steps, codes, store, shortcut)) {
        shortcut->kind = SHORTCUT_STORED_CODES;
        shortcut->flipped_bits = flipped_bits;
    }
}

/* It calls the INT32 that it reads FP32, so that nothing widens it on the way. So nothing else may read that. */
static void find_scaled_sums(Step *steps, const int *reads, Step *product, Shortcut *shortcut)
{
    const Step *cast = &steps[product->in[0]];
    if (!is_op(cast, SCALAR_CAST, KILN_F32) || reads[product->in[0]] > 1 || reads[cast->in[0]] > 1)
        return;
    const Step *corrected = &steps[cast->in[0]];
    const bool subtracts = is_op(corrected, SCALAR_SUB, KILN_I32);
    const bool has_correction = subtracts || is_op(corrected, SCALAR_ADD, KILN_I32);
    const int sums = has_correction ? corrected->in[0] : cast->in[0];
    if (steps[sums].kind != STEP_RESULT || steps[sums].type != KILN_I32 || reads[sums] > 1)
        return;
    if (has_correction) {
        const int correction = corrected->in[1];
        if (steps[correction].kind != STEP_LOAD || reads[correction] > 1)
            return;
        steps[correction].type = KILN_F32;
        product->in[product->in_count++] = correction;
    }
    steps[sums].type = KILN_F32;
    steps[sums].rounds = false;
    product->in[0] = sums;
    *shortcut = (Shortcut){SHORTCUT_SCALED_SUMS, subtracts};
}

static int *count_reads(Arena *arena, const Step *steps, int count)
{
    int *reads = NEW_ARRAY(arena, int, count);
    for (const Step *step = steps; step < steps + count; step++)
        for (int i = 0; i < step->in_count; i++)
            reads[step->in[i]]++;
    return reads;
}

static void drop_unread(Step *steps, int count, int *reads)
{
    for (int at = count - 1; at >= 0; at--) {
        if (reads[at] || steps[at].kind != STEP_SCALAR || steps[at].op == SCALAR_CHECK_INDEX)
            continue;
        for (int i = 0; i < steps[at].in_count; i++)
            reads[steps[at].in[i]]--;
        steps[at] = (Step){STEP_NUMBER, KILN_F32};
    }
}

const Kernel *take_shortcuts(Arena *arena, const Kernel *kernel, Shortcut *shortcuts)
{
    const int count = kernel->steps.count;
    const Step *given = kernel->steps.items;
    bool has_integers = false;
    for (int at = 0; at < count; at++)
        has_integers |= is_byte(given[at].type) || given[at].type == KILN_I32;
    if (!has_integers)
        return kernel;
    Kernel *copy = arena_copy(arena, kernel, sizeof *kernel);
    Step *steps = copy->steps.items = arena_copy(arena, given, count * sizeof(Step));
    const int *reads = count_reads(arena, given, count);
    for (int at = 0; at < count; at++) {
        Step *step = &steps[at];
        if (step->kind == STEP_STORE && is_byte(step->type) && !step->per_row)
            find_stored_codes(given, step, &shortcuts[at]);
        else if (is_op(step, SCALAR_MUL, KILN_F32))
            find_scaled_sums(steps, reads, step, &shortcuts[at]);
        else if (is_op(step, SCALAR_CAST, KILN_F32) && read_quantizer(given, &given[step->in[0]], step, &shortcuts[at]))
            shortcuts[at].kind = SHORTCUT_CODES_AS_FLOAT;
    }
    drop_unread(steps, count, count_reads(arena, steps, count));
    return copy;
}

/* ---- Running them ---- */

VECTORISED static void scale_sums(float *out, const uint32_t *sums, const float *scales, const uint32_t *corrections,
                                  bool subtracts, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        const uint32_t correction = corrections ? corrections[i] : 0;
        out[i] = (float)(int32_t)(subtracts ? sums[i] - correction : sums[i] + correction) * scales[i];
    }
}

INLINED void quantize_as(Shortcut how, bool divides, bool stores, void *out, const float *x, const float *divisors,
                         const float *zero_points, int64_t count)
{
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        float value = rintf(divides ? x[i] / divisors[i] : x[i]);
        if (zero_points)
            value += zero_points[i];
        value = value < how.lowest ? how.lowest : value;
        value = value > how.highest ? how.highest : value;
        const int32_t code = (int32_t)(isnan(value) ? 0 : value);
        if (stores)
            ((uint8_t *)out)[i] = (uint8_t)(code ^ how.flipped_bits);
        else
            ((float *)out)[i] = (float)code;
    }
}

/* Constant flags give each case a loop of its own. */
VECTORISED static void quantize(Shortcut how, void *out, const float *x, const float *divisors,
                                const float *zero_points, int64_t count)
{
    const bool stores = how.kind == SHORTCUT_STORED_CODES;
    if (how.divides && stores)
        quantize_as(how, true, true, out, x, divisors, zero_points, count);
    else if (how.divides)
        quantize_as(how, true, false, out, x, divisors, zero_points, count);
    else if (stores)
        quantize_as(how, false, true, out, x, divisors, zero_points, count);
    else
        quantize_as(how, false, false, out, x, divisors, zero_points, count);
}

void shortcut_apply(const Shortcut *shortcut, void *out, const void *const *in, int64_t count)
{
    if (shortcut->kind == SHORTCUT_SCALED_SUMS)
        scale_sums(out, in[0], in[1], in[2], shortcut->subtracts, count);
    else
        quantize(*shortcut, out, in[0], in[1], shortcut->has_zero_point ? in[1 + shortcut->divides] : NULL, count);
}
