/* The public interface for running an engine: from several threads, for long, and in the caller's memory.
 * KILN_TEST_DEVICE chooses the device. KILN_TEST_SCALE multiplies the numbers of calls; 10 is the soak test. */
#include <dlfcn.h>
#include <malloc.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "cuda/device/driver.h"
#include "kiln/kiln.h"
#include "rig.h"

enum { THREADS = 8, DEPTH = 200, WIDTH = 100, MOST_ROWS = 90 }; /* more shapes than a context keeps plans for */

static const char FIXTURE[] = "tests/fixtures/format-1.kiln";
static kiln_options *options;
static kiln_engine *engine;
static long scale = 1;
static bool is_on_gpu;
static _Alignas(16) float input[MOST_ROWS][DEPTH], expected[MOST_ROWS + 1][MOST_ROWS * WIDTH]; /* by rows */

#define ROWS(rows) (&(kiln_tensor){KILN_F32, 2, (int64_t[]){rows, DEPTH}, input})

static const kiln_tensor *run_rows(kiln_context *context, int64_t rows)
{
    const kiln_tensor *outputs;
    kiln_context_run(context, ROWS(rows), 1, &outputs, NULL);
    return outputs;
}

static int open_context(void **state)
{
    return kiln_context_create(engine, (kiln_context **)state, NULL);
}

static int close_context(void **state)
{
    kiln_context_destroy(*state);
    return 0;
}

static bool is_right(const void *result, int64_t rows)
{
    return !memcmp(result, (const void *)expected[rows], rows * WIDTH * sizeof(float));
}

/* Returns null if every result had the bits of the serial one. */
static void *run_mixed_shapes(void *seed)
{
    kiln_context *context;
    bool are_right = kiln_context_create(engine, &context, NULL) == KILN_OK;
    for (long i = 0; are_right && i < 100 * scale; i++) {
        const int64_t rows = 1 + rand_r(seed) % MOST_ROWS;
        const kiln_tensor *output = run_rows(context, rows);
        are_right = output && output->dims[0] == rows && is_right(output->data, rows);
    }
    kiln_context_destroy(context);
    return are_right ? NULL : seed;
}

static void threads_share_an_engine(void **state)
{
    (void)state;
    pthread_t threads[THREADS];
    unsigned seeds[THREADS];
    for (int i = 0; i < THREADS; i++) {
        seeds[i] = i;
        pthread_create(&threads[i], NULL, run_mixed_shapes, &seeds[i]);
    }
    for (int i = 0; i < THREADS; i++) {
        void *failure;
        pthread_join(threads[i], &failure);
        assert_null(failure);
    }
}

/* Of the whole GPU, so no other program may be using it. */
static size_t device_bytes_in_use(void)
{
    Driver driver;
    size_t free_bytes, all_bytes;
    if (!is_on_gpu)
        return 0;
    assert_int_equal(driver_load(&driver, &(int){0}, &(Error){0}), KILN_OK);
    assert_int_equal(driver.context_retain(&driver.context, 0), 0);
    driver_enter(&driver);
    int (*const measure)(size_t *, size_t *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemGetInfo_v2");
    assert_int_equal(measure(&free_bytes, &all_bytes), 0);
    driver_restore_context();
    return all_bytes - free_bytes;
}

typedef struct Usage {
    size_t host, device;
} Usage;

static Usage usage(void)
{
    const struct mallinfo2 heap = mallinfo2();
    return (Usage){heap.uordblks + heap.hblkhd, device_bytes_in_use()};
}

static void assert_flat(const char *since, Usage settled, size_t slack)
{
    const Usage now = usage();
    print_message("Since %s: from %zu to %zu bytes on the host, and from %zu to %zu on the GPU\n", since, settled.host,
                  now.host, settled.device, now.device);
    assert_true(now.host <= settled.host + slack && now.device <= settled.device + (2 << 20));
}

static void memory_stays_flat(void **state)
{
    Usage settled = {0};
    for (long i = 0, count = 10000 * scale; i < count; i++) {
        assert_non_null(run_rows(*state, 1 + i / 10 % MOST_ROWS));
        settled = i == count / 4 ? usage() : settled;
    }
    assert_flat("a quarter of the runs", settled, settled.host / 50);
    for (long i = 0; i < 20 * scale; i++) {
        kiln_engine *another;
        kiln_context *context;
        assert_int_equal(kiln_engine_load(FIXTURE, options, &another, NULL), KILN_OK);
        assert_int_equal(kiln_context_create(another, &context, NULL), KILN_OK);
        assert_non_null(run_rows(context, 3));
        kiln_context_destroy(context);
        kiln_engine_destroy(another);
        settled = i == 4 ? usage() : settled;
    }
    assert_flat("the fifth load", settled, 64 << 10);
}

static void a_wrong_input_leaves_the_context_usable(void **state)
{
    kiln_error err;
    const kiln_tensor *outputs;
    const kiln_tensor wrong[] = {{KILN_F32, 2, (int64_t[]){1, 7}, input},
                                 {KILN_F32, 2, (int64_t[]){-1, DEPTH}, input},
                                 {KILN_F16, 2, (int64_t[]){1, DEPTH}, input},
                                 {KILN_F32, 2, (int64_t[]){1, DEPTH}},
                                 {KILN_F32, 99}};
    for (int i = 0; i < COUNT_OF(wrong); i++) {
        assert_int_equal(kiln_context_run(*state, &wrong[i], 1, &outputs, &err), KILN_BAD_DATA);
        assert_non_null(strstr(err.message, "input \"x\""));
    }
    assert_true(is_right(run_rows(*state, 2)->data, 2));
}

typedef struct Caller {
    kiln_context *context;
    void *room;
    kiln_status meanwhile;
    int kernels;
} Caller;

static void *place_and_intrude(void *user, int index, const kiln_tensor *output)
{
    (void)index, (void)output;
    Caller *caller = user;
    caller->meanwhile = kiln_context_wait(caller->context, NULL);
    return caller->room;
}

static void count_products(void *user, const kiln_kernel_time *kernel)
{
    ((Caller *)user)->kernels += !strcmp(kernel->kind, "matmul") && kernel->node_count && kernel->milliseconds > 0;
}

static void outputs_go_where_the_caller_says_and_a_second_call_is_refused(void **state)
{
    void *room;
    assert_int_equal(kiln_context_pin(*state, sizeof *expected, &room, NULL), KILN_OK);
    assert_int_equal(kiln_context_warm_up(*state, &(kiln_tensor){KILN_F32, 2, (int64_t[]){5, DEPTH}}, 1, NULL),
                     KILN_OK);
    for (int turn = 0; turn < 3; turn++) {
        Caller caller = {*state, (float *)room + turn};
        const kiln_call call = {ROWS(5), 1, KILN_CALL_HOST, place_and_intrude, turn ? NULL : count_products, &caller};
        assert_int_equal(kiln_context_enqueue(*state, &call, NULL) || kiln_context_wait(*state, NULL), 0);
        assert_true(is_right(caller.room, 5));
        assert_int_equal(caller.meanwhile, KILN_BAD_USAGE);
        assert_int_equal(caller.kernels, !turn);
    }
}

static void an_engine_loads_from_memory_and_tells_its_range(void **state)
{
    (void)state;
    Arena *arena = arena_create(NULL);
    Bytes file;
    kiln_engine *copy;
    kiln_context *context;
    assert_int_equal(file_map(arena, FIXTURE, &file, &(Error){0}), KILN_OK);
    assert_int_equal(kiln_engine_load_bytes(file.data, file.size - 1, options, &copy, NULL), KILN_BAD_MODEL);
    assert_int_equal(kiln_engine_load_bytes(file.data, file.size, options, &copy, NULL), KILN_OK);
    arena_destroy(arena);
    const kiln_port *port = kiln_engine_input(copy, 0);
    assert_true(!strcmp(port->name, "x") && port->dims[0] == -1 && port->min_dims[0] == 1 && port->max_dims[0] == 8);
    assert_int_equal(kiln_context_create(copy, &context, NULL), KILN_OK);
    assert_true(is_right(run_rows(context, 4)->data, 4));
    kiln_context_destroy(context);
    kiln_engine_destroy(copy);
}

static int load_and_run_serially(void **state)
{
    const char *device = getenv("KILN_TEST_DEVICE");
    is_on_gpu = device && strcmp(device, "cpu") != 0;
    scale = getenv("KILN_TEST_SCALE") ? strtol(getenv("KILN_TEST_SCALE"), NULL, 10) : 1;
    for (int i = 0; i < MOST_ROWS * DEPTH; i++)
        input[i / DEPTH][i % DEPTH] = sinf((float)i);
    if (kiln_options_create(&options, NULL) || kiln_options_set(options, "device", device ? device : "cpu", NULL) ||
        kiln_options_set(options, "threads", "1", NULL) || kiln_engine_load(FIXTURE, options, &engine, NULL) ||
        open_context(state))
        return 1;
    for (int64_t rows = 1; rows <= MOST_ROWS; rows++)
        memcpy(expected[rows], run_rows(*state, rows)->data, rows * WIDTH * sizeof(float));
    close_context(state);
    *state = NULL;
    return 0;
}

#define WITH_CONTEXT(test) cmocka_unit_test_setup_teardown(test, open_context, close_context)

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(threads_share_an_engine), WITH_CONTEXT(memory_stays_flat),
                                       WITH_CONTEXT(a_wrong_input_leaves_the_context_usable),
                                       WITH_CONTEXT(outputs_go_where_the_caller_says_and_a_second_call_is_refused),
                                       cmocka_unit_test(an_engine_loads_from_memory_and_tells_its_range)};
    const int failures = cmocka_run_group_tests(tests, load_and_run_serially, NULL);
    kiln_engine_destroy(engine);
    kiln_options_destroy(options);
    return failures;
}
