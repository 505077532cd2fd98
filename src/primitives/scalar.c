#include "primitives/scalar.h"

#include <math.h>

#define SCALAR_ENTRY(name, text, operands) {text, operands},
static const struct {
    const char *name;
    int operand_count;
} scalar_ops[] = {SCALAR_OPS(SCALAR_ENTRY)};

const char *scalar_name(ScalarOp op)
{
    return scalar_ops[op].name;
}

bool scalar_changes_type(ScalarOp op)
{
    return op <= SCALAR_BIT_CAST;
}

int scalar_operand_count(ScalarOp op)
{
    return scalar_ops[op].operand_count;
}

static int64_t highest_integer(DType type)
{
    if (type == KILN_U64)
        return -1;
    return type == KILN_I64 ? INT64_MAX : (int64_t)dtype_highest(type);
}

Scalar scalar_identity(ScalarOp op, DType type)
{
    const bool is_float = dtype_is_float(type);
    if (op == SCALAR_MIN)
        return is_float ? (Scalar){.real = INFINITY} : (Scalar){.integer = highest_integer(type)};
    if (op == SCALAR_MAX)
        return is_float ? (Scalar){.real = -INFINITY} : (Scalar){.integer = (int64_t)dtype_lowest(type)};
    return is_float ? (Scalar){.real = op == SCALAR_MUL} : (Scalar){.integer = op == SCALAR_MUL};
}

static bool is_less(DType type, Scalar a, Scalar b)
{
    if (dtype_is_float(type))
        return a.real < b.real;
    return type == KILN_U64 ? (uint64_t)a.integer < (uint64_t)b.integer : a.integer < b.integer;
}

Scalar scalar_combine(ScalarOp op, DType type, Scalar a, Scalar b)
{
    const bool is_float = dtype_is_float(type);
    const uint64_t x = a.integer, y = b.integer;
    switch (op) {
    case SCALAR_ADD:
        return is_float ? (Scalar){.real = a.real + b.real} : (Scalar){.integer = (int64_t)(x + y)};
    case SCALAR_MUL:
        return is_float ? (Scalar){.real = a.real * b.real} : (Scalar){.integer = (int64_t)(x * y)};
    case SCALAR_MIN:
        return is_less(type, b, a) || (is_float && isnan(b.real)) ? b : a;
    case SCALAR_MAX:
        return is_less(type, a, b) || (is_float && isnan(b.real)) ? b : a;
    default:
        return b;
    }
}

DType scalar_type(DType type)
{
    if (dtype_is_float(type))
        return KILN_F64;
    return type == KILN_U64 ? KILN_U64 : KILN_I64;
}

Scalar scalar_read(const void *element, DType type)
{
    Scalar value;
    dtype_convert(&value, scalar_type(type), element, type, 1, false);
    return value;
}

void scalar_write(void *element, DType type, Scalar value)
{
    dtype_convert(element, type, &value, scalar_type(type), 1, false);
}
