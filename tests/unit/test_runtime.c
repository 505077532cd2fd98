/* The public interface for running an engine, from several threads. */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "kiln/kiln.h"
#include "rig.h"

enum { THREADS = 4, DEPTH = 200, WIDTH = 100, MOST_ROWS = 90 };

static kiln_engine *engine;
static float input[MOST_ROWS][DEPTH], expected[MOST_ROWS][WIDTH];

static const kiln_tensor *run_rows(kiln_context *context, int64_t rows)
{
    const kiln_tensor *outputs;
    kiln_context_run(context, &(kiln_tensor){KILN_F32, 2, (int64_t[]){rows, DEPTH}, input}, 1, &outputs, NULL);
    return outputs;
}

/* More shapes than a context keeps plans for. Returns null if all were right. */
static void *run_every_batch(void *unused)
{
    (void)unused;
    kiln_context *context;
    bool is_right = kiln_context_create(engine, &context, NULL) == KILN_OK;
    for (int64_t rows = 1; is_right && rows <= MOST_ROWS; rows++) {
        const kiln_tensor *output = run_rows(context, rows);
        is_right = output && output->dims[0] == rows;
        for (int64_t i = 0; is_right && i < rows * WIDTH; i++)
            is_right = fabsf(((const float *)output->data)[i] - expected[i / WIDTH][i % WIDTH]) < 0.1F;
    }
    kiln_context_destroy(context);
    return is_right ? NULL : &engine;
}

static void threads_share_an_engine(void **state)
{
    (void)state;
    for (int i = 0; i < MOST_ROWS * DEPTH; i++)
        input[i / DEPTH][i % DEPTH] = sinf((float)i);
    kiln_context *context;
    assert_int_equal(kiln_context_create(engine, &context, NULL), KILN_OK);
    memcpy(expected, run_rows(context, MOST_ROWS)->data, sizeof expected);
    kiln_context_destroy(context);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, run_every_batch, NULL);
    for (int i = 0; i < THREADS; i++) {
        void *failure;
        pthread_join(threads[i], &failure);
        assert_null(failure);
    }
}

static void a_wrong_input_leaves_the_context_usable(void **state)
{
    (void)state;
    kiln_context *context;
    kiln_error err;
    const kiln_tensor *outputs;
    assert_string_equal(kiln_engine_input(engine, 0)->name, "x");
    assert_int_equal(kiln_context_create(engine, &context, NULL), KILN_OK);
    assert_int_equal(
        kiln_context_run(context, &(kiln_tensor){KILN_F32, 2, (int64_t[]){1, 7}, input}, 1, &outputs, &err),
        KILN_BAD_DATA);
    assert_non_null(strstr(err.message, "[1, 7]"));
    assert_non_null(run_rows(context, 2));
    kiln_context_destroy(context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(threads_share_an_engine),
                                       cmocka_unit_test(a_wrong_input_leaves_the_context_usable)};
    const int failures = kiln_engine_load("tests/fixtures/format-1.kiln", NULL, &engine, NULL) ||
                         cmocka_run_group_tests(tests, NULL, NULL);
    kiln_engine_destroy(engine);
    return failures;
}
