/* The loops of recurrent layers. */
#include <math.h>

#include "kernels.h"

typedef struct Layer {
    DType type;
    int steps, batch, directions, size;
    bool has_extras; /* first states, terms, lengths, a clip, and weights that are an input */
} Layer;

static Recurrence usual(CellKind cell, Layer layer)
{
    Recurrence recurrence = {cell, .clip = layer.has_extras ? 1.5F : 0, .is_backward = {false, layer.directions > 1}};
    for (int direction = 0; direction < layer.directions; direction++)
        for (int i = cell != CELL_RNN; i < cell_activation_count(cell); i++)
            recurrence.activations[direction][i].function = FUNCTION_TANH;
    return recurrence;
}

static void check_layer(const char *route, const Recurrence *recurrence, Layer layer, const char *family)
{
    const CellKind cell = recurrence->cell;
    const DType type = layer.type;
    const int64_t size = layer.size;
    Program *p = begin_case(route, "%d gates of %d in %s, batch %d, %s", (int)cell, layer.size, dtype_name(type),
                            layer.batch, layer.has_extras ? "with extras" : "plain");
    Prim *in[RECUR_OPERAND_COUNT] = {0};
    Shape inputs = SHAPE(layer.steps, layer.batch, layer.directions, cell * size);
    if (recurrence->is_batch_major)
        inputs = SHAPE(layer.batch, layer.steps, layer.directions, cell * size);
    in[RECUR_INPUTS] = random_input(p, type, inputs);
    Prim *weights =
        (layer.has_extras ? random_input : random_weight)(p, type, SHAPE(layer.directions, cell * size, size));
    in[RECUR_WEIGHTS] = scale_by(p, weights, exp2(-ceil(log2((double)size) / 2)));
    if (layer.has_extras) {
        in[RECUR_HIDDEN] = random_input(p, type, SHAPE(layer.directions, layer.batch, size));
        in[RECUR_MEMORY] = random_input(p, type, SHAPE(layer.directions, layer.batch, size));
        in[RECUR_LENGTHS] = prim_unary(p, SCALAR_ABS, random_input(p, KILN_I64, SHAPE(layer.batch)));
        if (cell == CELL_LSTM || recurrence->resets_product)
            in[RECUR_TERMS] = random_weight(p, type, SHAPE(layer.directions, cell_term_count(cell) * size));
    }
    if (family)
        expect_gpu_family(family);
    end_case(p, prim_recur(p, recurrence, in), type, KERNEL_RECUR);
}

TEST(recurrences_of_each_cell)
{
    FOR(type, KILN_F16, KILN_F32) {
        FOR(form, 0, 1, 2, 3) {
            static const CellKind cells[] = {CELL_RNN, CELL_GRU, CELL_GRU, CELL_LSTM};
            static const int sizes[] = {5, 70, 33, 41};
            const Layer layer = {type, on_a_gpu(12, 4), form % 2 ? 11 : 3, form ? 2 : 1, sizes[form], form != 1};
            Recurrence recurrence = usual(cells[form], layer);
            recurrence.resets_product = form == 2;
            recurrence.is_backward[0] = form == 0;
            recurrence.is_batch_major = form % 2;
            check_layer("", &recurrence, layer, type == KILN_F32 ? "recurrent-fma" : NULL);
        }
    }
    assert_cases_hold();
}

TEST(recurrences_with_other_activations)
{
    FOR(type, KILN_BF16, KILN_F64) {
        const Layer layer = {type, 3, 9, 2, 12, true};
        Recurrence recurrence = usual(CELL_LSTM, layer);
        static const CellFunction functions[][MOST_ACTIVATIONS] = {
            {FUNCTION_HARD_SIGMOID, FUNCTION_ELU, FUNCTION_SCALED_TANH},
            {FUNCTION_SOFTSIGN, FUNCTION_LEAKY_RELU, FUNCTION_AFFINE},
            {FUNCTION_SOFTPLUS, FUNCTION_THRESHOLDED_RELU, FUNCTION_RELU}};
        for (int direction = 0; direction < 2; direction++)
            for (int i = 0; i < MOST_ACTIVATIONS; i++)
                recurrence.activations[direction][i] =
                    (CellActivation){functions[direction + (type == KILN_F64)][i], 0.25F, 0.5F};
        recurrence.forgets_by_input = type == KILN_F64;
        check_layer("", &recurrence, layer, NULL);
    }
    assert_cases_hold();
}

/* Their weights are in registers, then also in shared memory, and then also in L2. */
TEST(recurrences_of_many_units)
{
    FOR(size, on_a_gpu(256, 128), on_a_gpu(500, 150), on_a_gpu(701, 8)) {
        FOR(type, KILN_F16, KILN_F32) {
            const Layer layer = {type, on_a_gpu(5, 2), on_a_gpu(17, 2), 2, size, size % 2};
            const Recurrence recurrence = usual(type == KILN_F16 ? CELL_LSTM : CELL_GRU, layer);
            check_layer("-unroll-recurrences=off", &recurrence, layer, NULL);
        }
    }
    assert_cases_hold();
}

int run_recurrences_tests(void)
{
    const struct CMUnitTest recurrences[] = {
        cmocka_unit_test(recurrences_of_each_cell),
        cmocka_unit_test(recurrences_with_other_activations),
        cmocka_unit_test(recurrences_of_many_units),
    };
    return cmocka_run_group_tests(recurrences, NULL, NULL);
}
