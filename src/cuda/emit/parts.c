#include "cuda/emit/parts.h"

Draft begin_part(const Draft *whole, const Kernel *part)
{
    const Problem problem = {whole->hardware, whole->route, whole->plan, part};
    return draft_create(whole->arena, &problem, whole->has_wide_indices, whole->is_sketch);
}

static void align_arguments(Draft *draft)
{
    while (draft->arguments.length % sizeof(void *))
        text_append(&draft->arguments, "", 1);
}

void end_part(Draft *whole, const Draft *part, const char *name)
{
    text_format(&whole->constants, "\nnamespace %s {\n%s\nstruct alignas(8) Arguments {\n%s};\n\n%s}\n\n", name,
                part->constants.chars, part->members.chars, part->functions.chars);
    text_format(&whole->members, "    ::%s::Arguments %s;\n", name, name);
    align_arguments(whole);
    for (int i = 0; i < part->references.count; i++) {
        Reference reference = part->references.items[i];
        reference.at += whole->arguments.length;
        PUSH(whole->arena, whole->references, reference);
    }
    text_append(&whole->arguments, part->arguments.chars, part->arguments.length);
    if (!part->arguments.length) /* in C++, an empty struct still takes room */
        text_append(&whole->arguments, "", 1);
    align_arguments(whole);
}

static bool is_first_load_of(const Kernel *kernel, const Step *load)
{
    for (const Step *step = kernel->steps.items; step < load; step++)
        if (step->kind == STEP_LOAD && step->buffer == load->buffer)
            return false;
    return load->kind == STEP_LOAD;
}

void write_early_fetches(Draft *draft)
{
    enum { MOST_BYTES = 1 << 20 };
    const Kernel *kernel = draft->kernel;
    EMIT(draft, "DEVICE void fetch_early(const Arguments &args)\n{\n");
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++) {
        if (!is_first_load_of(kernel, step) || !draft->plan->buffers.items[step->buffer].constant)
            continue;
        const int64_t bytes = draft->plan->buffers.items[step->buffer].count * dtype_size(step->type);
        const char *address = add_address(draft, NULL, step->buffer, step->type, 0);
        EMIT(draft, "    fetch_lines(%s, %s);\n", address, add_index(draft, NULL, bytes <= MOST_BYTES ? bytes : 0));
    }
    EMIT(draft, "}\n\n");
}
