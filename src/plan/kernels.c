/* From groups to kernels. */
#include <stdlib.h>
#include <string.h>

#include "plan/groups.h"

typedef struct KernelWriter {
    Fusion *fusion;
    Group *group;
    Kernel *kernel;
    Arena *scratch;
    Table steps;   /* from a primitive and an access to the step that gives them */
    Table covered; /* the names in kernel->nodes */
} KernelWriter;

static void cover(KernelWriter *writer, const Prim *prim)
{
    if (prim->is_constant)
        return;
    for (int i = 0; i < prim->origins.count; i++) {
        const char *name = prim->origins.items[i];
        if (!table_get_name(&writer->covered, name))
            PUSH(writer->fusion->arena, writer->kernel->nodes, name);
        table_set_name(writer->scratch, &writer->covered, name, writer);
    }
}

static Access composed(const Shape *space, const Access *outer, const Prim *prim, const Access *inner)
{
    Access both;
    if (!access_compose(space, outer, &prim->shape, inner, &both))
        raise_error(KILN_INTERNAL, "a kernel cannot read primitive %d where it lies", prim->id);
    return both;
}

static Operand operand_for(KernelWriter *writer, const Prim *prim)
{
    Operand operand = {.type = prim->type, .shape = prim->shape, .access = access_dense(&prim->shape)};
    for (; !writer->fusion->decisions[prim->id].is_stored; prim = prim->in[0]) {
        cover(writer, prim);
        operand.access = composed(&operand.shape, &operand.access, prim, &prim->attr.view);
    }
    const Place *place = &writer->fusion->decisions[prim->id].place;
    operand.buffer = place->buffer;
    operand.access = composed(&operand.shape, &operand.access, prim, &place->access);
    return operand;
}

static void take_operands(KernelWriter *writer, const Prim *prim)
{
    static const KernelKind kinds[] = {[PRIM_MATMUL] = KERNEL_MATMUL,
                                       [PRIM_CONV] = KERNEL_CONV,
                                       [PRIM_ATTENTION] = KERNEL_ATTENTION,
                                       [PRIM_SCAN] = KERNEL_SCAN,
                                       [PRIM_SCATTER] = KERNEL_SCATTER,
                                       [PRIM_ARGSORT] = KERNEL_ARGSORT,
                                       [PRIM_SUPPRESS] = KERNEL_SUPPRESS,
                                       [PRIM_SURVEY] = KERNEL_SURVEY,
                                       [PRIM_CUSTOM] = KERNEL_CUSTOM,
                                       [PRIM_RECUR] = KERNEL_RECUR,
                                       [PRIM_PACKED_MATMUL] = KERNEL_PACKED_MATMUL,
                                       [PRIM_UNPACK] = KERNEL_UNPACK};
    Kernel *kernel = writer->kernel;
    kernel->kind = kinds[prim->kind];
    kernel->attr = prim->attr;
    for (int i = prim->kind == PRIM_SCATTER; i < prim->in_count; i++)
        kernel->operands[kernel->operand_count++] = operand_for(writer, prim->in[i]);
}

/* ---- Steps ---- */

static int add_step(KernelWriter *writer, Step step)
{
    const Group *group = writer->group;
    step.per_row = group->reduced_axes != 0;
    for (int axis = 0; axis < group->space.rank; axis++)
        step.per_row &= !(group->reduced_axes >> axis & 1 && step.access.strides[axis]);
    for (int i = 0; i < step.in_count; i++)
        step.per_row &= step.kind == STEP_REDUCE || writer->kernel->steps.items[step.in[i]].per_row;
    PUSH(writer->fusion->arena, writer->kernel->steps, step);
    return writer->kernel->steps.count - 1;
}

static bool must_round(const KernelWriter *writer, const Prim *prim)
{
    if (!dtype_is_float(prim->type) || dtype_size(prim->type) > 2)
        return false;
    const bool is_cast = prim->kind == PRIM_MAP && scalar_changes_type(prim->attr.op);
    if (is_cast && !is_loose_cast(prim))
        return !is_exact_cast(prim);
    /* What is computed in several places must come out the same as if it had been stored. */
    const Decision *decision = &writer->fusion->decisions[prim->id];
    return dtype_size(prim->type) == 1 || decision->host || (!decision->is_stored && decision->demands.count > 1) ||
           route_is(writer->fusion->route, KNOB_ROUNDING, "every");
}

static int step_for(KernelWriter *writer, const Prim *prim, const Access *access);

static int compute(KernelWriter *writer, const Prim *prim, const Access *access)
{
    const Shape *space = &writer->group->space;
    Step step = {STEP_SCALAR, prim->type, .rounds = must_round(writer, prim)};
    Access inner = *access;
    if (prim->kind == PRIM_VIEW || prim->kind == PRIM_CONCAT) {
        const Prim *source = prim->in[0];
        if (prim->kind == PRIM_VIEW)
            inner = composed(space, access, prim, &prim->attr.view);
        else
            source = piece_read(space, access, prim, &inner);
        if (!source)
            raise_error(KILN_INTERNAL, "a kernel cannot read one piece of primitive %d", prim->id);
        const int same = step_for(writer, source, &inner);
        cover(writer, prim);
        return same;
    }
    if (prim->is_constant && !is_outer_sum(prim)) {
        step = (Step){STEP_NUMBER, prim->type,
                      .number = scalar_read(constant_evaluate(writer->scratch, prim).data, prim->type)};
    } else if (prim->kind == PRIM_MAP) {
        step.op = prim->attr.op;
        if (step.op == SCALAR_CHECK_INDEX)
            step.buffer = add_buffer(writer->fusion->arena, writer->fusion->plan, (Buffer){BUFFER_FAULT, KILN_I64});
        for (; step.in_count < prim->in_count; step.in_count++)
            step.in[step.in_count] = step_for(writer, prim->in[step.in_count], access);
    } else if (prim->kind == PRIM_REDUCE) {
        reduced_access(writer->group, prim, access, &inner);
        step = (Step){STEP_REDUCE, prim->type, prim->attr.reduce.op, {step_for(writer, prim->in[0], &inner)},
                      1,           step.rounds};
        writer->kernel->kind = KERNEL_REDUCE;
    } else if (prim->kind == PRIM_GATHER) {
        step = (Step){STEP_GATHER,
                      prim->type,
                      .in = {step_for(writer, prim->in[1], access)},
                      .in_count = 1,
                      .buffer = operand_for(writer, prim->in[0]).buffer,
                      .access = composed(space, access, prim, &prim->attr.view),
                      .number.integer = known_alignment(prim->in[1]),
                      .count = shape_count(&prim->in[0]->shape)};
    } else if (prim->kind == PRIM_SAMPLE) {
        step.kind = STEP_GATHER;
        for (; step.in_count < 2; step.in_count++)
            step.in[step.in_count] = step_for(writer, prim->in[step.in_count + 1], access);
        step.buffer = operand_for(writer, prim->in[0]).buffer;
        step.access = composed(space, access, prim, &prim->attr.view);
        step.plane = prim->attr.sample.plane;
        step.count = shape_count(&prim->in[0]->shape);
    } else {
        step.kind = STEP_RESULT;
        take_operands(writer, prim);
    }
    cover(writer, prim);
    return add_step(writer, step);
}

static int load_or_compute(KernelWriter *writer, const Prim *prim, const Access *access)
{
    const Decision *decision = &writer->fusion->decisions[prim->id];
    if (!decision->is_stored)
        return compute(writer, prim, access);
    Step step = {STEP_LOAD, prim->type, .buffer = decision->place.buffer,
                 .access = composed(&writer->group->space, access, prim, &decision->place.access)};
    if (decision->host != uncut(writer->group))
        return add_step(writer, step);
    step.kind = STEP_STORE;
    step.in[step.in_count++] = compute(writer, prim, access);
    add_step(writer, step);
    return step.in[0];
}

static int step_for(KernelWriter *writer, const Prim *prim, const Access *access)
{
    const struct {
        int64_t id;
        Access access;
    } key = {prim->id, *access};
    const int *known = table_get(&writer->steps, &key, sizeof key);
    if (known)
        return *known;
    const int step = load_or_compute(writer, prim, access);
    table_set(writer->scratch, &writer->steps, &key, sizeof key, arena_copy(writer->scratch, &step, sizeof step));
    return step;
}

/* ---- The order of the axes ---- */

/* Appends the chosen axes to a new space, the narrowest stride of `guide` last, merging what can be merged. */
static void append_axes(const Kernel *kernel, uint32_t chosen, const Access *guide, Shape *space, Access *accesses)
{
    const int64_t first = space->rank;
    while (chosen) {
        int axis = __builtin_ctz(chosen);
        for (int other = axis + 1; other < kernel->space.rank; other++)
            if (chosen >> other & 1 && llabs(guide->strides[other]) > llabs(guide->strides[axis]))
                axis = other;
        chosen &= ~(1U << axis);
        const int64_t extent = kernel->space.dims[axis];
        bool merges = space->rank > first;
        for (int i = 0; i < kernel->steps.count; i++)
            merges =
                merges && accesses[i].strides[space->rank - 1] == kernel->steps.items[i].access.strides[axis] * extent;
        if (extent == 1)
            continue;
        if (!merges)
            space->dims[space->rank++] = 1;
        space->dims[space->rank - 1] *= extent;
        for (int i = 0; i < kernel->steps.count; i++)
            accesses[i].strides[space->rank - 1] = kernel->steps.items[i].access.strides[axis];
    }
}

void arrange_axes(Arena *scratch, Kernel *kernel, uint32_t reduced)
{
    Access *accesses = NEW_ARRAY(scratch, Access, kernel->steps.count);
    const Step *store = &kernel->steps.items[kernel->steps.count - 1], *row_guide = store;
    for (const Step *step = store; step >= kernel->steps.items; step--)
        if (step->kind == STEP_LOAD && !step->per_row)
            row_guide = step;
    Shape space = {0};
    append_axes(kernel, ((1U << kernel->space.rank) - 1) & ~reduced, &store->access, &space, accesses);
    if (!space.rank)
        space = SHAPE(1);
    const int64_t kept = space.rank;
    append_axes(kernel, reduced, &row_guide->access, &space, accesses);
    kernel->space = space;
    kernel->reduced_rank = (int)(space.rank - kept);
    for (int i = 0; i < kernel->steps.count; i++)
        memcpy(kernel->steps.items[i].access.strides, accesses[i].strides, sizeof accesses[i].strides);
}

void match_rows(Kernel *product)
{
    Operand *left = &product->operands[0];
    Shape shape = product->space;
    shape.dims[shape.rank - 1] = from_last(&left->shape, 0);
    const Access dense = access_dense(&shape);
    if (!access_compose(&shape, &dense, &left->shape, &left->access, &left->access))
        raise_error(KILN_INTERNAL, "the rows of a product cannot be split into %s", shape_text(&shape).chars);
    left->shape = shape;
}

static void write_kernel(KernelWriter *writer)
{
    const Group *group = writer->group;
    const Prim *root = group->root;
    Kernel *kernel = writer->kernel;
    const bool has_steps = root->kind == PRIM_VIEW || root->kind == PRIM_MAP || root->kind == PRIM_REDUCE ||
                           root->kind == PRIM_GATHER || root->kind == PRIM_SAMPLE || is_contraction(root);
    if (group->computes_root && !has_steps) {
        take_operands(writer, root);
        cover(writer, root);
        kernel->result = (Operand){group->place.buffer, root->type, root->shape, group->place.access};
        return;
    }
    const int value = (group->computes_root ? compute : step_for)(writer, root, &group->in_root);
    /* The store rounds anyway. */
    Step *last = &kernel->steps.items[value];
    last->rounds &= last->kind == STEP_SCALAR && last->op == SCALAR_CAST_SATURATE;
    add_step(writer, (Step){STEP_STORE, root->type, .in = {value}, .in_count = 1, .buffer = group->place.buffer,
                            .access = group->place.access});
    if (kernel->kind == KERNEL_MAP && group->reduced_axes)
        kernel->kind = KERNEL_REDUCE;
    if (kernel->kind == KERNEL_MAP || kernel->kind == KERNEL_REDUCE)
        arrange_axes(writer->scratch, kernel, group->reduced_axes);
    if (kernel->kind == KERNEL_MATMUL)
        match_rows(kernel);
    if (!kernel->nodes.count)
        cover(writer, root);
}

static void write_group(Fusion *fusion, Group *group)
{
    for (int i = 0; i < group->cut_count; i++)
        write_group(fusion, &group->cuts[i]);
    if (group->cuts || group->is_dropped)
        return;
    Kernel kernel = {KERNEL_MAP, group->space};
    KernelWriter writer = {fusion, group, &kernel, arena_create(fusion->scratch)};
    write_kernel(&writer);
    arena_destroy(writer.scratch);
    PUSH(fusion->arena, fusion->plan->kernels, kernel);
}

void write_kernels(Fusion *fusion)
{
    for (int i = fusion->kernels.count - 1; i >= 0; i--)
        write_group(fusion, fusion->kernels.items[i]);
}
