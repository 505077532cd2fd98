/* The scalar operations that maps, reductions, scans and scatters apply. */
#pragma once

#include "base/dtype.h"

/* X(NAME, text, operands). Operands share one type, which is also the result's, except that:
 *   the casts give any type, as dtype_convert does, and BIT_CAST any type of the same size. A fused kernel may leave
 *   the result of CAST from one float to a 16-bit one unrounded; CAST_STRICT, which is a model's own, always rounds;
 *   IS_NAN, EQUAL, LESS and LESS_EQUAL give bool;
 *   SELECT takes a bool first, and gives the second operand where it is true.
 * Floats narrower than FP32 compute in FP32. Integers wrap. DIV and REM on integers truncate, and give 0 for a
 * divisor of 0; REM has the dividend's sign. POW on integers gives 0 for a negative exponent, unless the base is 1 or
 * -1. ROUND ties to even. MIN and MAX pass NaN on. NOT, AND, OR and XOR are bitwise, and logical on bool. A shift by
 * the type's width or more gives 0. Those from FLOOR to ATANH take floats only.
 * CHECK_INDEX (index, extent, site), on INT64, clamps the index to [0, extent). If that changes it, a back end writes
 * an IndexFault. */
#define SCALAR_OPS(X)                    \
    X(CAST, "cast", 1)                   \
    X(CAST_STRICT, "cast_strict", 1)     \
    X(CAST_SATURATE, "cast_saturate", 1) \
    X(BIT_CAST, "bit_cast", 1)           \
    X(NEGATE, "negate", 1)               \
    X(ABS, "abs", 1)                     \
    X(NOT, "not", 1)                     \
    X(IS_NAN, "is_nan", 1)               \
    X(FLOOR, "floor", 1)                 \
    X(CEIL, "ceil", 1)                   \
    X(ROUND, "round", 1)                 \
    X(SQRT, "sqrt", 1)                   \
    X(EXP, "exp", 1)                     \
    X(EXPM1, "expm1", 1)                 \
    X(LOG, "log", 1)                     \
    X(LOG1P, "log1p", 1)                 \
    X(TANH, "tanh", 1)                   \
    X(SIGMOID, "sigmoid", 1)             \
    X(ERF, "erf", 1)                     \
    X(SIN, "sin", 1)                     \
    X(COS, "cos", 1)                     \
    X(TAN, "tan", 1)                     \
    X(ASIN, "asin", 1)                   \
    X(ACOS, "acos", 1)                   \
    X(ATAN, "atan", 1)                   \
    X(SINH, "sinh", 1)                   \
    X(COSH, "cosh", 1)                   \
    X(ASINH, "asinh", 1)                 \
    X(ACOSH, "acosh", 1)                 \
    X(ATANH, "atanh", 1)                 \
    X(ADD, "add", 2)                     \
    X(SUB, "sub", 2)                     \
    X(MUL, "mul", 2)                     \
    X(DIV, "div", 2)                     \
    X(REM, "rem", 2)                     \
    X(POW, "pow", 2)                     \
    X(MIN, "min", 2)                     \
    X(MAX, "max", 2)                     \
    X(AND, "and", 2)                     \
    X(OR, "or", 2)                       \
    X(XOR, "xor", 2)                     \
    X(SHIFT_LEFT, "shift_left", 2)       \
    X(SHIFT_RIGHT, "shift_right", 2)     \
    X(EQUAL, "equal", 2)                 \
    X(LESS, "less", 2)                   \
    X(LESS_EQUAL, "less_equal", 2)       \
    X(SELECT, "select", 3)               \
    X(CHECK_INDEX, "check_index", 3)

#define SCALAR_ENUMERATOR(name, text, operands) SCALAR_##name,
typedef enum ScalarOp { SCALAR_OPS(SCALAR_ENUMERATOR) SCALAR_OP_COUNT } ScalarOp;

/* One element: `real` for float types, `integer` for the rest (the bits, for UINT64). */
typedef union Scalar {
    double real;
    int64_t integer;
} Scalar;

/* One index that was out of range. `site` says whose it was, and is zero while there is no fault. The GPU writes all
 * 16 bytes at once, so the faults of two threads cannot mix. */
typedef struct IndexFault {
    _Alignas(16) int64_t index;
    uint32_t extent, site;
} IndexFault;

const char *scalar_name(ScalarOp op);
bool scalar_changes_type(ScalarOp op); /* the casts */
int scalar_operand_count(ScalarOp op);

/* What a reduction by ADD, MUL, MIN or MAX starts from, and so gives for no elements. */
Scalar scalar_identity(ScalarOp op, DType type);

/* One step of such a reduction, in 64 bits. CAST gives `b`. */
Scalar scalar_combine(ScalarOp op, DType type, Scalar a, Scalar b);

/* The type of an array of Scalars that holds values of `type`: FP64, INT64 or UINT64. */
DType scalar_type(DType type);
Scalar scalar_read(const void *element, DType type);
void scalar_write(void *element, DType type, Scalar value);
