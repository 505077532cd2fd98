#include "plan/chains.h"

#include "plan/demands.h"
#include "plan/neighbours.h"
#include "plan/sharing.h"
#include "plan/siblings.h"
#include "plan/sites.h"

enum { LONGEST_CHAIN = 3 };

typedef struct Chaining {
    Arena *arena;
    Plan *plan;
    const Selector *selector;
    const int *users; /* by buffer */
} Chaining;

/* ---- Any chain ---- */

static bool is_product_by_weights(const Plan *plan, const Kernel *kernel)
{
    return kernel->kind == KERNEL_MATMUL && kernel->operands[1].shape.rank == 2 &&
           operand_is_constant(plan, &kernel->operands[1]) && !kernel->parts.count && !kernel_has_pairs(kernel);
}

/* Whether the operand has the same elements as the kernel's last store, in the same rows. */
static bool is_result_of(const Operand *operand, const Kernel *kernel)
{
    const Step *store = kernel_store(kernel);
    Operand written = {store->buffer, store->type, kernel->space, store->access}, read = *operand;
    if (read.buffer != written.buffer || from_last(&read.shape, 0) != from_last(&written.shape, 0))
        return false;
    access_coalesce(&written.shape, (Access *[]){&written.access}, 1);
    access_coalesce(&read.shape, (Access *[]){&read.access}, 1);
    return shape_equal(&read.shape, &written.shape) && access_equal(&read.access, &written.access);
}

/* Whether the second layer multiplies all that the first stores, and has no other use for it. */
static bool feeds(const Kernel *first, const Kernel *second)
{
    return first->operands[0].type == second->operands[0].type && kernel_count_steps(first, STEP_STORE) == 1 &&
           !kernel_count_steps(first, STEP_MOMENTS) && is_result_of(&second->operands[0], first) &&
           !reads_any(second, first, STEP_STORE);
}

static Kernel chain_of(Arena *arena, KernelKind kind, const Kernel *layers, int count)
{
    Kernel chain = {kind, layers[count - 1].space, .operands = {layers[0].operands[0]}, .operand_count = 1};
    for (int i = 0; i < count; i++) {
        chain.operands[chain.operand_count++] = layers[i].operands[1];
        append_parts(arena, &chain, &layers[i]);
    }
    return chain;
}

/* If the knob allows it and a family takes it. Whether one does depends on whether the tensors between are stored. */
static bool accept_chain(const Chaining *c, Knob knob, uint32_t site, const Kernel *layers, const Kernel *chain)
{
    Buffer *buffers = c->plan->buffers.items;
    const int links = chain->parts.count - 1;
    int64_t counts[LONGEST_CHAIN];
    if (is_off_at(c->selector->route, knob, site))
        return false;
    for (int i = 0; i < links; i++) {
        Buffer *between = &buffers[kernel_store(&layers[i])->buffer];
        counts[i] = between->count;
        if (hands_over(c->plan, c->users, &layers[i]))
            between->count = 0;
    }
    if (selector_takes(c->selector, c->plan, chain)) {
        note_site(c->plan, knob, site, &chain->nodes);
        return true;
    }
    for (int i = 0; i < links; i++)
        buffers[kernel_store(&layers[i])->buffer].count = counts[i];
    return false;
}

/* True if it has made a chain of just that many layers. */
typedef bool Link(const Chaining *c, const Kernel *layers, int count, Kernel *chain);

/* The longest chain that starts at a kernel wins. */
static void join_chains(Arena *arena, Plan *plan, const Selector *selector, int longest, Link *link)
{
    Arena *scratch = arena_create(arena);
    const Chaining chaining = {arena, plan, selector, count_users(scratch, plan)};
    Kernel *kernels = plan->kernels.items, chain;
    const int count = plan->kernels.count;
    plan->kernels.count = 0;
    for (int k = 0; k < count; k++) {
        int length = (int)min_i64(longest, count - k);
        while (length > 1 && !link(&chaining, kernels + k, length, &chain))
            length--;
        if (length > 1)
            kernels[k += length - 1] = chain;
        kernels[plan->kernels.count++] = kernels[k];
    }
    arena_destroy(scratch);
}

/* ---- Two products ---- */

static bool link_products(const Chaining *c, const Kernel *layers, int count, Kernel *chain)
{
    const Kernel *first = &layers[0], *second = &layers[1];
    if (!is_product_by_weights(c->plan, first) || !is_product_by_weights(c->plan, second) || !feeds(first, second))
        return false;
    if (from_last(&second->space, 0) > from_last(&first->space, 0)) /* the next pair has more to save */
        return false;
    *chain = chain_of(c->arena, KERNEL_CHAIN, layers, count);
    return accept_chain(c, KNOB_JOIN_PRODUCTS, kernel_site(first), layers, chain);
}

void join_products(Arena *arena, Plan *plan, const Selector *selector)
{
    join_chains(arena, plan, selector, 2, link_products);
}

/* ---- A depthwise convolution and its neighbours ---- */

static bool filters_images(const Plan *plan, const Kernel *kernel)
{
    return is_depthwise(kernel) && kernel->space.rank == 4 && operand_is_constant(plan, &kernel->operands[1]) &&
           !kernel_has_phases(kernel) && !kernel_pools(kernel);
}

/* Sees a product's rows as the pixels of the images that it makes. */
static bool view_as_images(Operand *rows, const Shape *made)
{
    const Operand plain = *rows;
    rows->shape = *made;
    rows->shape.dims[made->rank - 1] = from_last(&plain.shape, 0);
    const Access dense = access_dense(&rows->shape);
    return access_compose(&rows->shape, &dense, &plain.shape, &plain.access, &rows->access);
}

static bool link_depthwise(const Chaining *c, const Kernel *layers, int count, Kernel *chain)
{
    const int middle = !filters_images(c->plan, &layers[0]);
    const Kernel *depthwise = &layers[middle];
    if (!filters_images(c->plan, depthwise) || count > middle + 2)
        return false;
    for (int i = 0; i < count; i++)
        if (i != middle && !is_product_by_weights(c->plan, &layers[i]))
            return false;
    for (int i = 1; i < count; i++)
        if (!hands_over(c->plan, c->users, &layers[i - 1]) || !feeds(&layers[i - 1], &layers[i]))
            return false;
    *chain = chain_of(c->arena, KERNEL_DEPTHWISE_CHAIN, layers, count);
    chain->attr = depthwise->attr;
    if (middle && !view_as_images(&chain->operands[0], &depthwise->operands[0].shape))
        return false;
    return accept_chain(c, KNOB_JOIN_DEPTHWISE, kernel_site(depthwise), layers, chain);
}

void join_depthwise(Arena *arena, Plan *plan, const Selector *selector)
{
    join_chains(arena, plan, selector, LONGEST_CHAIN, link_depthwise);
}
