#include "cuda/emit/parts.h"

Draft begin_part(const Draft *whole, const Kernel *part)
{
    Arena *arena = whole->arena;
    return (Draft){arena,
                   whole->hardware,
                   whole->route,
                   whole->plan,
                   part,
                   .has_wide_indices = whole->has_wide_indices,
                   .constants = text_create(arena),
                   .members = text_create(arena),
                   .functions = text_create(arena),
                   .arguments = text_create(arena)};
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
    align_arguments(whole);
}

static bool is_first_load_of(const Kernel *kernel, const Step *load)
{
    for (const Step *step = kernel->steps.items; step < load; step++)
        if (step->kind == STEP_LOAD && step->buffer == load->buffer)
            return false;
    return load->kind == STEP_LOAD;
}

/* Of a small constant, or of an input that a part reads whole. Otherwise 0. */
static int64_t bytes_to_fetch(const Kernel *part, const Buffer *buffer)
{
    enum { SMALL = 1 << 20, LARGEST_INPUT = 16 << 20 };
    const int64_t bytes = buffer->count * dtype_size(buffer->type);
    if (buffer->constant)
        return bytes <= SMALL ? bytes : 0;
    return buffer->count <= shape_count(&part->space) && bytes <= LARGEST_INPUT ? bytes : 0;
}

void write_early_fetches(Draft *draft)
{
    EMIT(draft, "DEVICE void fetch_early(const Arguments &args)\n{\n");
    for (int i = 0; i < kernel_part_count(draft->kernel); i++) {
        const Kernel *part = kernel_part(draft->arena, draft->kernel, i);
        for (const Step *step = part->steps.items; step <= kernel_store(part); step++) {
            if (!is_first_load_of(part, step))
                continue;
            const Buffer *buffer = &draft->plan->buffers.items[step->buffer];
            if (!buffer->constant && buffer->kind != BUFFER_INPUT)
                continue;
            const char *address = add_address(draft, NULL, step->buffer, step->type, 0);
            EMIT(draft, "    fetch_lines(%s, %s);\n", address, add_index(draft, NULL, bytes_to_fetch(part, buffer)));
        }
    }
    EMIT(draft, "}\n\n");
}
