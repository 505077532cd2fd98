#include "cpu/operands.h"

#include "base/resources.h"

bool operand_is_in_order(const Operand *operand)
{
    Access from_start = operand->access;
    from_start.offset = 0;
    return access_is_dense(&from_start, &operand->shape);
}

size_t operand_room(const Operand *operand)
{
    const size_t converted = operand->type == KILN_F32 ? 0 : sizeof(float),
                 ordered = operand_is_in_order(operand) ? 0 : dtype_size(operand->type);
    return round_up(shape_count(&operand->shape), BUFFER_ALIGNMENT) * (converted + ordered);
}

const float *as_floats(const char *buffer, const Operand *operand, float *room)
{
    enum { BLOCK = 1 << 14 };
    const int64_t count = shape_count(&operand->shape), size = dtype_size(operand->type);
    const char *from = buffer + operand->access.offset * size;
    if (!operand_is_in_order(operand)) {
        const Access dense = access_dense(&operand->shape);
        float *ordered = operand->type == KILN_F32 ? room : room + count;
        copy_strided(ordered, &dense, buffer, &operand->access, &operand->shape, (int)size);
        from = (const char *)ordered;
    }
    if (operand->type == KILN_F32)
        return (const float *)from;
#pragma omp parallel for if (with_threads(count > BLOCK))
    for (int64_t first = 0; first < count; first += BLOCK)
        dtype_convert(room + first, KILN_F32, from + first * size, operand->type, min_i64(BLOCK, count - first), false);
    return room;
}

const float *operand_floats(const Run *run, const Operand *operand, float *room)
{
    return as_floats(run->addresses[operand->buffer], operand, room);
}

const void *in_order(Arena *arena, const char *buffer, const Operand *operand)
{
    const int size = dtype_size(operand->type);
    if (operand_is_in_order(operand))
        return buffer + operand->access.offset * size;
    const Access dense = access_dense(&operand->shape);
    void *copy = arena_alloc(arena, shape_count(&operand->shape), size);
    copy_strided(copy, &dense, buffer, &operand->access, &operand->shape, size);
    return copy;
}
