/* Which kernels' code is compiled, and which of it an engine keeps. */
#include <stdatomic.h>
#include <string.h>

#include "cuda/device/device.h"
#include "cuda/emit/text.h"
#include "plan/twins.h"

static const char *text_of(Arena *arena, const Problem *problem, const Tactic *tactic)
{
    const Draft draft = draft_kernel(arena, problem, tactic);
    return draft_text(&draft);
}

/* With its key. A text is spelled out only the first time that its digest comes. */
static Draft sketch_of(Arena *arena, Compiler *compiler, const Problem *problem, const Tactic *tactic)
{
    if (tactic->draft)
        return *tactic->draft;
    Draft sketch = sketch_kernel(arena, problem, tactic);
    const char *digest = draft_text(&sketch);
    sketch.text_key = compiler_recall_key(compiler, digest);
    if (!sketch.text_key)
        sketch.text_key = compiler_learn_key(compiler, digest, text_of(arena, problem, tactic));
    return sketch;
}

static bool is_kept(Arena *arena, Compiler *compiler, const Problem *problem, const Tactic *tactic)
{
    const Binary *binary = compiler_find(compiler, sketch_of(arena, compiler, problem, tactic).text_key);
    return binary && binary->is_kept;
}

static void warn_of_missing_fp8(Device *device, const Kernel *kernel)
{
    const bool multiplies_fp8 = kernel_flops(kernel) > 0 && kernel->operands[0].type == KILN_E4M3;
    if (!multiplies_fp8 || device->selector.hardware.has_fp8 || atomic_exchange(&device->has_warned_of_fp8, true))
        return;
    report(&device->options.reporter, KILN_LOG_WARNING,
           "%s has no FP8 arithmetic, so FP8 products run in FP16 with the same rounding, and gain no speed",
           device->selector.hardware.target);
}

Draft sketch_chosen(Arena *arena, Device *device, const Plan *plan, const Kernel *kernel)
{
    const Problem problem = selector_problem(&device->selector, plan, kernel);
    warn_of_missing_fp8(device, kernel);
    return sketch_of(arena, &device->compiler, &problem, kernel->tactic);
}

const char *chosen_text(Arena *arena, Device *device, const Plan *plan, const Kernel *kernel)
{
    const Problem problem = selector_problem(&device->selector, plan, kernel);
    warn_of_missing_fp8(device, kernel);
    return text_of(arena, &problem, kernel->tactic);
}

bool repeats_twin(const Kernel *kernel)
{
    const Kernel *twin = first_twin(kernel);
    return twin && twin->tactic == kernel->tactic;
}

/* Says whether it was not kept before. */
static bool keep(Binary *binary)
{
    const bool is_new = !binary->is_kept;
    binary->is_kept = true;
    return is_new;
}

/* Each kernel costs time to compile and room in the engine, so one that is somewhat slower may stand in for it. */
static bool has_kept_stand_in(Compiler *compiler, const Problem *problem, const Tactics *ranked)
{
    const double slowest = 1.5 * ranked->items[0].microseconds + 4;
    for (const Tactic *tactic = ranked->items; tactic < ranked->items + ranked->count; tactic++)
        if (tactic->microseconds <= slowest && is_kept(ranked->arena, compiler, problem, tactic))
            return true;
    return false;
}

static bool keep_enough(Arena *scratch, Device *device, const Problem *problem)
{
    Compiler *compiler = &device->compiler;
    const Tactics ranked = selector_rank(scratch, &device->selector, problem);
    bool has_added = false;
    for (const Tactic *tactic = ranked.items; tactic < ranked.items + ranked.count; tactic++)
        if (tactic->is_general)
            has_added |= keep(compiler_request(compiler, text_of(scratch, problem, tactic)));
    if (!has_kept_stand_in(compiler, problem, &ranked))
        has_added |= keep(compiler_request(compiler, text_of(scratch, problem, ranked.items)));
    return has_added;
}

bool cuda_survey(Device *device, const Plan *plan, Keeping keeping)
{
    Arena *scratch = arena_create(device->arena);
    bool has_added = false;
    for (int i = 0; i < plan->kernels.count; i++) {
        const Kernel *kernel = &plan->kernels.items[i];
        if (repeats_twin(kernel))
            continue;
        if (keeping == KEEPS_ENOUGH) {
            const Problem problem = selector_problem(&device->selector, plan, kernel);
            has_added |= keep_enough(scratch, device, &problem);
            continue;
        }
        Binary *binary = compiler_request(&device->compiler, chosen_text(scratch, device, plan, kernel));
        if (keeping == KEEPS_CHOSEN)
            has_added |= keep(binary);
    }
    arena_destroy(scratch);
    return has_added;
}

bool cuda_has_kept_code(Arena *scratch, Device *device, const Plan *plan)
{
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        if (repeats_twin(kernel))
            continue;
        const Problem problem = selector_problem(&device->selector, plan, kernel);
        if (!is_kept(scratch, &device->compiler, &problem, kernel->tactic))
            return false;
    }
    return true;
}

/* The best tactic that was compiled ahead, or the best of all if that has been loaded since. */
const Tactic *cuda_settle(void *device, const Problem *problem, const Tactics *ranked)
{
    Compiler *compiler = &((Device *)device)->compiler;
    if (!compiler->has_kept)
        return NULL;
    for (Tactic *tactic = ranked->items; tactic < ranked->items + ranked->count; tactic++) {
        const Draft sketch = sketch_of(ranked->arena, compiler, problem, tactic);
        tactic->draft = arena_copy(ranked->arena, &sketch, sizeof sketch);
        const Binary *binary = compiler_find(compiler, sketch.text_key);
        if (binary && (binary->is_kept || (tactic == ranked->items && binary->function)))
            return tactic;
    }
    return NULL;
}

bool uses_dependent_launch(const Device *device)
{
    return device->selector.hardware.has_dependent_launch &&
           route_is(&device->options.route, KNOB_DEPENDENT_LAUNCH, "on");
}

/* By the text of every candidate, so that it does not depend on which has won. */
uint64_t cuda_identify(Arena *arena, const Device *device, const Plan *plan)
{
    uint64_t id = plan->kernels.count > 1 && uses_dependent_launch(device);
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        Arena *scratch = arena_create(arena);
        const Problem problem = selector_problem(&device->selector, plan, kernel);
        const Tactics candidates = selector_candidates(scratch, &device->selector, &problem);
        for (int i = 0; i < candidates.count; i++) {
            const char *text = text_of(scratch, &problem, &candidates.items[i]);
            id = hash_bytes(text, strlen(text), id + kernel->goes_backward);
        }
        arena_destroy(scratch);
    }
    return id;
}

json_t *cuda_describe_launch(Arena *arena, const Device *device, const Plan *plan, const Kernel *kernel)
{
    const Problem problem = selector_problem(&device->selector, plan, kernel);
    const Draft draft = draft_kernel(arena, &problem, kernel->tactic);
    return json_pack("{sI si si}", "blocks", (json_int_t)draft.blocks, "threads", draft.threads, "shared_bytes",
                     draft.shared_bytes);
}
