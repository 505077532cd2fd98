/* Windows, filter banks and Fourier transforms. */
#include <math.h>

#include "ops/fourier.h"

static DType output_datatype(const Node *node, int output)
{
    (void)output;
    return type_attribute(node, "output_datatype", KILN_F32);
}

enum { HANN, HAMMING, BLACKMAN };

static void lower_window(Op *op)
{
    Program *p = op->p;
    const double terms[][3] = {[HANN] = {0.5, 0.5},
                               [BLACKMAN] = {0.42, 0.5, 0.08},
                               [HAMMING] = {node_float(op->node, "alpha", 0.54F), node_float(op->node, "beta", 0.46F)}};
    const double *a = terms[op->variant];
    const int64_t size = op_int(op, 0, 0), period = size - !node_int(op->node, "periodic", 1);
    Prim *angles = scale_by(p, counting(p, KILN_F64, size, 0, 1), 2 * M_PI / (double)period);
    Prim *y = subtract_from(p, a[0], scale_by(p, prim_unary(p, SCALAR_COS, angles), a[1]));
    y = add(p, y, scale_by(p, prim_unary(p, SCALAR_COS, scale_by(p, angles, 2)), a[2]));
    op_output(op, 0, prim_cast(p, y, output_datatype(op->node, 0)));
}

static double to_mel(double hertz)
{
    return 2595 * log10(1 + hertz / 700);
}

static void lower_mel_weight_matrix(Op *op)
{
    const int64_t bands = op_int(op, 0, 0), length = op_int(op, 1, 0);
    const double rate = op_number(op, 2, 0), lowest = to_mel(op_number(op, 3, 0)),
                 highest = to_mel(op_number(op, 4, 0));
    const Shape shape = checked_shape(SHAPE(length / 2 + 1, bands));
    Tensor weights = program_table(op->p, output_datatype(op->node, 0), &shape);
    for (int64_t band = 0; band < bands; band++) {
        double edges[3];
        for (int i = 0; i < 3; i++) {
            const double mel = lowest + (highest - lowest) * (double)(band + i) / (double)(bands + 2);
            edges[i] = floor((double)(length + 1) * 700 * (pow(10, mel / 2595) - 1) / rate);
        }
        for (int64_t bin = 0; bin < shape.dims[0]; bin++) {
            const double at = (double)bin, far = edges[at < edges[1] ? 0 : 2];
            tensor_set(&weights, bin * bands + band,
                       far == edges[1] ? at == far : fmax(0, (at - far) / (edges[1] - far)));
        }
    }
    op_output(op, 0, prim_constant(op->p, &weights));
}

static void lower_dft(Op *op)
{
    Program *p = op->p;
    Prim *x = widen(p, expect_float(op_input_of_rank(op, 0, 2, MAX_MODEL_RANK), "the input"));
    const int last = (int)x->shape.rank - 1, axis = normal_axis(normal_axis(op_int(op, 2, -2), last + 1), last);
    const bool is_inverse = node_int(op->node, "inverse", 0), is_one_sided = node_int(op->node, "onesided", 0);
    const int64_t n = x->shape.dims[axis], length = op_int(op, 1, is_inverse && is_one_sided ? 2 * (n - 1) : n);
    const bool gives_reals = is_inverse && is_one_sided;
    x = prim_move_axis(p, x, axis, last - 1);
    if (gives_reals) {
        /* Each bin but the first and the middle one stands for its mirror image too. */
        Prim *twice = with_integer(p, SCALAR_MUL, counting(p, KILN_I64, n, 0, 2), 2);
        Prim *itself = prim_cast(p, is_within(p, twice, 0, (double)length), x->type);
        x = multiply(p, x, add(p, itself, prim_cast(p, is_within(p, twice, 1, (double)length - 1), x->type)));
    }
    const int64_t bins = is_one_sided && !is_inverse ? length / 2 + 1 : length;
    Prim *y = fourier(p, x, length, bins, is_inverse ? 1 : -1);
    y = scale_by(p, gives_reals ? prim_slice(p, y, last, 0, 1, 1) : y, is_inverse ? 1 / (double)length : 1);
    op_output(op, 0, prim_cast(p, prim_move_axis(p, y, last - 1, axis), op->in[0]->type));
}

static void lower_stft(Op *op)
{
    Program *p = op->p;
    Prim *x = widen(p, expect_float(op_input_of_rank(op, 0, 2, 3), "the signal"));
    if (x->shape.rank == 2)
        x = unsqueeze(p, x, 2);
    Prim *window = op_input(op, 2) ? widen(p, op_input_of_rank(op, 2, 1, 1)) : NULL;
    const int64_t n = x->shape.dims[1], parts = x->shape.dims[2], step = op_int(op, 1, 0);
    const int64_t length = op_int(op, 3, window ? window->shape.dims[0] : n);
    if (step < 1 || length < 1 || length > n)
        raise_error(KILN_BAD_MODEL, "the frame's step or length does not fit a signal of shape %s",
                    shape_text(&x->shape).chars);
    const Shape shape = checked_shape(SHAPE(x->shape.dims[0], (n - length) / step + 1, length, parts));
    Prim *frames = prim_view(p, x, &shape, &(Access){0, {n * parts, min_i64(step, n) * parts, parts, 1}});
    if (window)
        frames = multiply(p, frames, unsqueeze(p, expect_shape(window, "the window", SHAPE(length)), 1));
    const int64_t bins = node_int(op->node, "onesided", 1) ? length / 2 + 1 : length;
    op_output(op, 0, prim_cast(p, fourier(p, frames, length, bins, -1), op->in[0]->type));
}

static const Operator operators[] = {
    {"BlackmanWindow", 1, 1, 1, lower_window, output_datatype, BLACKMAN},
    {"DFT", 1, 3, 1, lower_dft, .traits = OP_ACCUMULATES,
     .note = "An FFT of any length; short transforms are one product."},
    {"HammingWindow", 1, 1, 1, lower_window, output_datatype, HAMMING},
    {"HannWindow", 1, 1, 1, lower_window, output_datatype, HANN},
    {"MelWeightMatrix", 5, 5, 1, lower_mel_weight_matrix, output_datatype},
    {"STFT", 2, 4, 1, lower_stft, .traits = OP_ACCUMULATES},
};

const OperatorFamily signal_family = {"Signals", operators, COUNT_OF(operators)};
