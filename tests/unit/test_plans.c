/* What the contexts of one engine share. */
#include "cpu/cpu.h"
#include "engine/engine.h"
#include "onnx/onnx.h"
#include "rig.h"

static void note_plan(void *noted, const Plan *plan, const double *milliseconds)
{
    (void)milliseconds;
    *(const Plan **)noted = plan;
}

/* In a new context, which stays in the arena. */
static const Plan *plan_for_batch(Arena *arena, Engine *engine, int64_t batch)
{
    Error err;
    Context *context;
    const Plan *plan = NULL;
    const Tensor input = tensor_create(arena, KILN_F32, &SHAPE(batch, 32, 2, 2));
    assert_int_equal(context_create(arena, engine, &context, &err), KILN_OK);
    assert_int_equal(context_set_inputs(context, &input, &err), KILN_OK);
    assert_int_equal(context_profile(context, note_plan, (void *)&plan, &err), KILN_OK);
    return plan;
}

static Status compare_plans(void *arena, Error *err)
{
    Model *model;
    Engine *engine;
    ModelFile file = {"tests/fixtures/small.onnx", .bounds = DEFAULT_BOUNDS};
    TRY(file_map(arena, file.name, &file.contents, err));
    TRY(onnx_read(arena, &file, &model, err));
    TRY(model_check(model, err));
    TRY(engine_create(arena, model, &(EngineOptions){&cpu_backend, {.threads = 1}}, &engine, err));
    Arena *contexts = arena_create(arena);
    const Plan *first = plan_for_batch(contexts, engine, 2);
    assert_ptr_not_equal(plan_for_batch(contexts, engine, 3), first);
    assert_ptr_equal(plan_for_batch(contexts, engine, 2), first);
    TRY(engine_compile(engine, err)); /* after which other tactics may be the best */
    assert_ptr_not_equal(plan_for_batch(contexts, engine, 2), first);
    return KILN_OK;
}

static void contexts_share_the_plan_of_a_shape(void **state)
{
    (void)state;
    Arena *arena = arena_create(NULL);
    assert_int_equal(guarded(compare_plans, arena, &(Error){0}), KILN_OK);
    arena_destroy(arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(contexts_share_the_plan_of_a_shape)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
