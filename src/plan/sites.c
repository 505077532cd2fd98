#include "plan/sites.h"

#include <string.h>

static uint64_t place_key(DType type, const Shape *shape, const Access *access, uint64_t key)
{
    enum { VECTOR_ELEMENTS = 16 };
    return strides_hash(access, shape, hash_number(access->offset % VECTOR_ELEMENTS, key + type));
}

uint64_t kernel_work_hash(const Kernel *kernel)
{
    uint64_t key = shape_hash(&kernel->space, hash_number(kernel->reduced_rank, kernel->kind));
    for (const Operand *operand = kernel->operands; operand < kernel->operands + kernel->operand_count; operand++)
        key = place_key(operand->type, &operand->shape, &operand->access, shape_hash(&operand->shape, key));
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        const int facts[] = {step->kind, step->type, step->op, step->in[0], step->in[1], step->in[2], step->rounds};
        key = hash_bytes(facts, sizeof facts, key);
        if (step_touches_memory(step))
            key = place_key(step->type, &kernel->space, &step->access, key);
    }
    const bool convolves = kernel->kind == KERNEL_CONV || kernel->kind == KERNEL_DEPTHWISE_CHAIN;
    return convolves ? hash_bytes(&kernel->attr.conv, sizeof kernel->attr.conv, key) : key;
}

/* Never zero, which stands for the whole model. */
static uint32_t as_site(uint64_t hash)
{
    return (uint32_t)hash | 1;
}

uint32_t kernel_site(const Kernel *kernel)
{
    return as_site(kernel_work_hash(kernel));
}

static uint32_t prim_site(const Prim *prim)
{
    uint64_t hash = shape_hash(&prim->shape, hash_number(prim->kind, prim->type));
    for (int i = 0; i < prim->in_count; i++)
        hash = shape_hash(&prim->in[i]->shape, hash);
    return as_site(hash);
}

bool is_off_at(const Route *route, Knob knob, uint32_t site)
{
    return !strcmp(knob_info(knob)->values[route_choice_at(route, knob, site)], "off");
}

bool is_off_everywhere(const Route *route, Knob knob)
{
    return route_is(route, knob, "off") && !route_has_pins(route, knob);
}

void note_site(Plan *plan, Knob knob, uint32_t site, const Names *nodes)
{
    if (nodes->count)
        PUSH(plan->arena, plan->sites, (SiteNote){knob, site, nodes->items[0]});
}

Prim *apply_at_sites(Rewriter *r, Prim *prim)
{
    const SitedRule *sited = r->sited;
    const Prim *original = r->original;
    if (route_has_pins(sited->route, sited->knob) && is_off_at(sited->route, sited->knob, prim_site(original)))
        return prim;
    Prim *result = sited->rule(r, prim);
    if (result != prim)
        note_site(sited->plan, sited->knob, prim_site(original), &original->origins);
    return result;
}
