/* What the host does with the driver when the caller brings buffers and streams. The driver is the fake one. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "fake_cuda.h"
#include "kiln/kiln.h"
#include "rig.h"

enum { ROOMS = 4, ROOM = 4096 };

static _Alignas(256) char inputs[ROOMS][ROOM], outputs[ROOMS][ROOM];

typedef struct Loaded {
    kiln_engine *engine;
    kiln_context *context;
} Loaded;

static Loaded load_on(const char *device)
{
    Loaded loaded;
    kiln_options *options;
    kiln_options_create(&options, NULL);
    kiln_options_set(options, "device", device, NULL);
    assert_int_equal(kiln_engine_load("tests/fixtures/small.onnx", options, &loaded.engine, NULL), KILN_OK);
    assert_int_equal(kiln_context_create(loaded.engine, &loaded.context, NULL), KILN_OK);
    kiln_options_destroy(options);
    return loaded;
}

static void unload(Loaded loaded)
{
    kiln_context_destroy(loaded.context);
    kiln_engine_destroy(loaded.engine);
}

static void *give_room(void *room, int index, const kiln_tensor *output)
{
    (void)index, (void)output;
    return room;
}

static kiln_status enqueue(Loaded loaded, int64_t batch, void *input, void *output, void *stream, unsigned flags)
{
    const kiln_tensor tensor = {KILN_F32, 4, (int64_t[]){batch, 32, 2, 2}, input};
    fake_forget();
    return kiln_context_enqueue(loaded.context, &(kiln_call){&tensor, 1, flags, give_room, NULL, output, stream}, NULL);
}

static void one_graph_follows_the_callers_buffers(void **state)
{
    (void)state;
    void *context, *stream;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    cuStreamCreate(&stream, 0);
    const Loaded loaded = load_on("cuda");
    enqueue(loaded, 2, inputs[0], outputs[0], stream, 0);
    const FakeCounts before = fake_counts();
    for (int i = 1; i < ROOMS; i++) {
        assert_int_equal(enqueue(loaded, 2, inputs[i], outputs[i], stream, 0), KILN_OK);
        assert_true(fake_has_seen(inputs[i]) && fake_has_seen(outputs[i]));
        assert_false(fake_has_seen(inputs[i - 1]) || fake_has_seen(outputs[i - 1]));
    }
    const FakeCounts after = fake_counts();
    assert_ptr_equal(after.last_stream, stream);
    assert_int_equal(after.captures, before.captures + 1);
    assert_int_equal(after.graph_launches, before.graph_launches + ROOMS - 1);
    assert_int_equal(after.launches + after.device_copies + after.waits,
                     before.launches + before.device_copies + before.waits);

    enqueue(loaded, 2, inputs[0], outputs[0], stream, KILN_CALL_NO_GRAPH);
    assert_int_equal(fake_counts().graph_launches, after.graph_launches);
    enqueue(loaded, 2, inputs[0], outputs[0], stream, 0);
    assert_true(fake_has_seen(inputs[0]) && !fake_has_seen(inputs[ROOMS - 1]));
    unload(loaded);
    cuStreamDestroy_v2(stream);
}

static void calls_stay_in_order_across_streams(void **state)
{
    (void)state;
    void *context, *streams[3] = {NULL};
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    cuStreamCreate(&streams[1], 0);
    cuStreamCreate(&streams[2], 0);
    const Loaded loaded = load_on("cuda");
    const long races = fake_counts().races;
    for (const char *turn = "0112210200"; *turn; turn++) {
        const long handovers = fake_counts().handovers;
        assert_int_equal(enqueue(loaded, 2, inputs[0], outputs[0], streams[*turn - '0'], 0), KILN_OK);
        assert_in_range(fake_counts().handovers - handovers, 0, 1);
    }
    enqueue(loaded, 2, inputs[0], outputs[0], streams[1], 0);
    assert_int_equal(kiln_context_wait(loaded.context, NULL), KILN_OK);
    const Loaded other = load_on("cuda");
    enqueue(other, 2, inputs[0], outputs[0], streams[2], 0);
    assert_int_equal(fake_counts().races, races);
    enqueue(loaded, 2, inputs[0], outputs[0], NULL, 0); /* nothing orders two contexts */
    assert_int_equal(fake_counts().races, races + 1);
    unload(other);
    unload(loaded);
    cuStreamDestroy_v2(streams[1]);
    cuStreamDestroy_v2(streams[2]);
}

static void other_buffers_are_copied(void **state)
{
    (void)state;
    const Loaded loaded = load_on("cuda");
    for (int is_host = 0; is_host < 2; is_host++) {
        const long copies = fake_counts().device_copies;
        char *input = inputs[0] + (is_host ? 0 : 4), *output = outputs[0] + (is_host ? 0 : 4);
        memset(output, 1, 64);
        assert_int_equal(enqueue(loaded, 2, input, output, NULL, is_host ? KILN_CALL_HOST : 0), KILN_OK);
        assert_false(fake_has_seen(input) || fake_has_seen(output));
        assert_int_equal(fake_counts().device_copies, copies + (is_host ? 0 : 2));
        assert_int_equal(output[63], 0);
    }
    assert_int_equal(enqueue(loaded, 2, inputs[0], NULL, NULL, 0), KILN_NO_MEMORY);
    unload(loaded);
}

static void engines_on_two_gpus_leave_the_threads_own_current(void **state)
{
    (void)state;
    void *own, *now;
    cuDevicePrimaryCtxRetain(&own, 0);
    cuCtxSetCurrent(own);
    const Loaded both[] = {load_on("cuda:0"), load_on("cuda:1")};
    for (int i = 0; i < 6; i++) {
        assert_int_equal(kiln_engine_gpu(both[i % 2].engine), i % 2);
        assert_int_equal(enqueue(both[i % 2], 2, inputs[0], outputs[0], NULL, 0), KILN_OK);
        cuCtxGetCurrent(&now);
        assert_ptr_equal(now, own);
    }
    unload(both[0]);
    unload(both[1]);
    cuCtxGetCurrent(&now);
    assert_ptr_equal(now, own);
}

static void nothing_stays_on_the_device(void **state)
{
    (void)state;
    const Loaded loaded = load_on("cuda");
    static _Alignas(256) char input[1 << 16], output[1 << 16]; /* room for the largest batch */
    FakeCounts settled = {0};
    for (int i = 0; i < 600; i++) {
        assert_int_equal(enqueue(loaded, 2 + i / 2 % 100, input, output, NULL, 0), KILN_OK);
        settled = i == 199 ? fake_counts() : settled;
    }
    assert_int_equal(fake_counts().bytes, settled.bytes);
    assert_int_equal(fake_counts().objects, settled.objects);
    unload(loaded);
    assert_int_equal(fake_counts().bytes + fake_counts().objects, 0);
}

/* ---- Threads ---- */

typedef struct Caller {
    kiln_engine *engine;
    int64_t first_batch, batches;
    pthread_t thread;
    bool has_succeeded, has_ended;
} Caller;

/* In a context of its own. */
static void *call_with_each_batch(void *state)
{
    static const float images[200][32][2][2];
    Caller *caller = state;
    kiln_context *context;
    caller->has_succeeded = kiln_context_create(caller->engine, &context, NULL) == KILN_OK;
    for (int64_t i = 0; i < caller->batches; i++) {
        const kiln_tensor tensor = {KILN_F32, 4, (int64_t[]){caller->first_batch + i, 32, 2, 2}, (void *)images};
        const kiln_tensor *results;
        caller->has_succeeded &= kiln_context_run(context, &tensor, 1, &results, NULL) == KILN_OK;
    }
    kiln_context_destroy(context);
    return NULL;
}

static void call_from_another_thread(void *state)
{
    enum { PATIENCE_SECONDS = 60 };
    Caller *caller = state;
    pthread_create(&caller->thread, NULL, call_with_each_batch, caller);
    caller->has_ended = !pthread_timedjoin_np(caller->thread, NULL, &(struct timespec){time(NULL) + PATIENCE_SECONDS});
}

static void a_thread_that_prepares_a_shape_holds_up_no_other(void **state)
{
    (void)state;
    const Loaded loaded = load_on("cuda");
    call_with_each_batch(&(Caller){loaded.engine, 100, 1});
    Caller other = {loaded.engine, 101, 1}; /* a new shape, with the same code */
    fake_during_next_load(call_from_another_thread, &other);
    const kiln_tensor pixel = {KILN_F32, 4, (int64_t[]){1, 32, 1, 1}, inputs[0]}, *results; /* needs other code */
    assert_int_equal(kiln_context_run(loaded.context, &pixel, 1, &results, NULL), KILN_OK);
    assert_true(other.has_ended && other.has_succeeded);
    unload(loaded);
}

static void threads_plan_and_forget_shapes_together(void **state)
{
    (void)state;
    const Loaded loaded = load_on("cuda");
    Caller callers[4];
    for (int i = 0; i < COUNT_OF(callers); i++) {
        callers[i] = (Caller){loaded.engine, 1 + i / 2 * 60, 100};
        pthread_create(&callers[i].thread, NULL, call_with_each_batch, &callers[i]);
    }
    for (int i = 0; i < COUNT_OF(callers); i++) {
        pthread_join(callers[i].thread, NULL);
        assert_true(callers[i].has_succeeded);
    }
    unload(loaded);
    assert_int_equal(fake_counts().bytes + fake_counts().objects, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(one_graph_follows_the_callers_buffers),
                                       cmocka_unit_test(calls_stay_in_order_across_streams),
                                       cmocka_unit_test(other_buffers_are_copied),
                                       cmocka_unit_test(engines_on_two_gpus_leave_the_threads_own_current),
                                       cmocka_unit_test(a_thread_that_prepares_a_shape_holds_up_no_other),
                                       cmocka_unit_test(threads_plan_and_forget_shapes_together),
                                       cmocka_unit_test(nothing_stays_on_the_device)};
    setenv("KILN_CACHE_DIR", "build/test-cache", true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
