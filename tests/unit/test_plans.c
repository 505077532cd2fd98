/* What the contexts of one engine share, and what the kernels of one plan do. */
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "cuda/emit/text.h"
#include "engine/engine.h"
#include "onnx/onnx.h"
#include "plan/twins.h"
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

/* Layers 0 and 5 touch the ports, 3 has another floor, and 4 adds another tensor than it multiplies. */
static Program *make_layers(Arena *arena)
{
    Program *p = program_create(arena);
    const Tensor weights = tensor_create(arena, KILN_F16, &SHAPE(64, 64));
    Prim *x = prim_input(p, KILN_F16, &SHAPE(100, 64)), *earlier = x;
    for (int layer = 0; layer < 6; layer++) {
        Prim *product = prim_matmul(p, x, prim_weight(p, &weights, layer + 1), KILN_F16);
        Prim *sum = prim_binary(p, SCALAR_ADD, product, layer == 4 ? earlier : x);
        earlier = x;
        x = prim_with_number(p, SCALAR_MAX, sum, layer == 3 ? 0.5 : 0.25);
    }
    PUSH(arena, p->outputs, x);
    return p;
}

static void assert_drafts_agree(Arena *arena, const Selector *selector, const Plan *plan, const Kernel *kernel)
{
    const Problem own = selector_problem(selector, plan, kernel),
                  twins = selector_problem(selector, plan, first_twin(kernel));
    const Draft fresh = draft_kernel(arena, &own, kernel->tactic), copied = draft_kernel(arena, &twins, kernel->tactic);
    assert_string_equal(draft_text(&fresh), draft_text(&copied));
    assert_memory_equal(fresh.arguments.chars, copied.arguments.chars, fresh.arguments.length);
    for (int i = 0; i < fresh.references.count; i++)
        if (fresh.references.items[i].buffer != PACKED_WEIGHTS)
            assert_int_equal(fresh.references.items[i].buffer, twin_buffer(kernel, copied.references.items[i].buffer));
}

static Status compare_twins(void *arena, Error *err)
{
    Device *device;
    Plan *plan;
    TRY(cuda_backend.open(arena, &(DeviceOptions){.target = "sm_90a"}, &device, err));
    const Selector *selector = cuda_backend.selector(device);
    TRY(plan_create(arena, make_layers(arena), &(PlanOptions){.selector = selector}, &plan, err));
    assert_int_equal(plan->kernels.count, 6);
    for (int i = 0; i < plan->kernels.count; i++)
        assert_int_equal(plan->kernels.items[i].twin_distance, i == 2);
    assert_drafts_agree(arena, selector, plan, &plan->kernels.items[2]);
    return KILN_OK;
}

static void only_kernels_that_differ_in_nothing_but_buffers_are_twins(void **state)
{
    (void)state;
    Arena *arena = arena_create(NULL);
    assert_int_equal(guarded(compare_twins, arena, &(Error){0}), KILN_OK);
    arena_destroy(arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(contexts_share_the_plan_of_a_shape),
                                       cmocka_unit_test(only_kernels_that_differ_in_nothing_but_buffers_are_twins)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
