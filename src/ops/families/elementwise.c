/* Arithmetic, comparisons, logic and casts. */
#include <math.h>

#include "ops/algebra.h"

static void lower_unary(Op *op)
{
    op_output(op, 0, prim_unary(op->p, op->variant, op->in[0]));
}

/* Older opsets let Erf and a few others take integers. */
static void lower_real_function(Op *op)
{
    Prim *x = op->in[0], *real = dtype_is_float(x->type) ? x : prim_cast(op->p, x, KILN_F64);
    op_output(op, 0, prim_cast(op->p, prim_unary(op->p, op->variant, real), x->type));
}

static Prim *combine_all(Op *op, ScalarOp by)
{
    Prim *result = op->in[0];
    for (int i = 1; i < op->in_count; i++)
        result = prim_binary(op->p, by, result, op_input_of_rank(op, i, 0, MAX_MODEL_RANK));
    return result;
}

static void lower_combination(Op *op)
{
    op_output(op, 0, combine_all(op, op->variant));
}

static void lower_mean(Op *op)
{
    op_output(op, 0, prim_with_number(op->p, SCALAR_DIV, combine_all(op, SCALAR_ADD), op->in_count));
}

static void lower_swapped(Op *op)
{
    op_output(op, 0, prim_binary(op->p, op->variant, op->in[1], op->in[0]));
}

static void lower_reciprocal(Op *op)
{
    op_output(op, 0, reciprocal(op->p, op->in[0]));
}

static Prim *is_negative(Program *p, Prim *x)
{
    return prim_with_number(p, SCALAR_LESS, x, 0);
}

static void lower_sign(Op *op)
{
    Program *p = op->p;
    Prim *x = op->in[0], *is_positive = prim_binary(p, SCALAR_LESS, prim_number(p, x->type, 0), x);
    Prim *at_least_minus_one = prim_select(p, is_negative(p, x), prim_number(p, x->type, -1), x);
    op_output(op, 0, prim_select(p, is_positive, prim_number(p, x->type, 1), at_least_minus_one));
}

static void lower_pow(Op *op)
{
    Program *p = op->p;
    Prim *base = op->in[0], *exponent = op->in[1];
    DType type = exponent->type == KILN_F64 ? KILN_F64 : wide_type(base->type);
    if (!dtype_is_float(type))
        type = dtype_is_float(exponent->type) ? KILN_F64 : KILN_I64;
    if (base->type == exponent->type)
        type = base->type;
    op_output(
        op, 0,
        prim_cast(p, prim_binary(p, SCALAR_POW, prim_cast(p, base, type), prim_cast(p, exponent, type)), base->type));
}

static void lower_mod(Op *op)
{
    Program *p = op->p;
    Prim *divisor = op->in[1], *rest = prim_binary(p, SCALAR_REM, op->in[0], divisor);
    if (!node_int(op->node, "fmod", 0) && dtype_is_signed(rest->type)) {
        Prim *signs_differ = prim_binary(p, SCALAR_XOR, is_negative(p, rest), is_negative(p, divisor));
        Prim *zero =
            prim_select(p, is_negative(p, divisor), prim_number(p, rest->type, -0.0), prim_number(p, rest->type, 0));
        rest = prim_select(p, prim_with_number(p, SCALAR_EQUAL, rest, 0), zero,
                           prim_select(p, signs_differ, add(p, rest, divisor), rest));
    }
    op_output(op, 0, rest);
}

static void lower_bit_shift(Op *op)
{
    static const char *const directions[] = {"LEFT", "RIGHT", NULL};
    Program *p = op->p;
    Prim *x = op->in[0], *bits = op->in[1];
    const bool goes_right = op_choice(op, "direction", directions);
    const int most = 8 * dtype_size(x->type) - 1;
    if (goes_right && dtype_is_signed(x->type))
        bits = keep_where(p, is_within(p, bits, 0, most), bits, most);
    op_output(op, 0, prim_binary(p, goes_right ? SCALAR_SHIFT_RIGHT : SCALAR_SHIFT_LEFT, x, bits));
}

static void lower_is_inf(Op *op)
{
    Program *p = op->p;
    Prim *x = widen(p, expect_float(op->in[0], "X")), *found = prim_fill(p, KILN_BOOL, &x->shape, false);
    if (node_int(op->node, "detect_positive", 1))
        found = prim_with_number(p, SCALAR_EQUAL, x, INFINITY);
    if (node_int(op->node, "detect_negative", 1))
        found = prim_binary(p, SCALAR_OR, found, prim_with_number(p, SCALAR_EQUAL, x, -INFINITY));
    op_output(op, 0, found);
}

static void lower_where(Op *op)
{
    op_output(op, 0, prim_select(op->p, op->in[0], op->in[1], op->in[2]));
}

static void lower_clip(Op *op)
{
    Prim *x = op->in[0];
    if (op_input(op, 1))
        x = prim_binary(op->p, SCALAR_MAX, x, op_scalar(op, 1));
    op_output(op, 0, op_input(op, 2) ? prim_binary(op->p, SCALAR_MIN, x, op_scalar(op, 2)) : x);
}

static DType type_cast_to(const Node *node, int output)
{
    (void)output;
    return type_attribute(node, "to", KILN_NO_TYPE);
}

static void lower_cast(Op *op)
{
    const DType type = op_input(op, 1) ? op->in[1]->type : type_cast_to(op->node, 0);
    const bool saturates = dtype_is_float(type) && dtype_size(type) == 1 && node_int(op->node, "saturate", 1);
    const ScalarOp exact = dtype_is_float(type) && dtype_size(type) == 2 ? SCALAR_CAST_STRICT : SCALAR_CAST;
    op_output(op, 0, prim_cast_by(op->p, saturates ? SCALAR_CAST_SATURATE : exact, op->in[0], type));
}

static void lower_bit_cast(Op *op)
{
    op_output(op, 0, prim_cast_by(op->p, SCALAR_BIT_CAST, op->in[0], type_cast_to(op->node, 0)));
}

static void lower_identity(Op *op)
{
    op_output(op, 0, op->in[0]);
}

#define UNARY(name, scalar, ...)                                            \
    {                                                                       \
        name, 1, 1, 1, lower_unary, .variant = SCALAR_##scalar, __VA_ARGS__ \
    }
#define REAL(name, scalar, ...)                                                     \
    {                                                                               \
        name, 1, 1, 1, lower_real_function, .variant = SCALAR_##scalar, __VA_ARGS__ \
    }
#define BINARY(name, scalar, ...)                                                 \
    {                                                                             \
        name, 2, 2, 1, lower_combination, .variant = SCALAR_##scalar, __VA_ARGS__ \
    }

static const Operator operators[] = {
    UNARY("Abs", ABS),
    REAL("Acos", ACOS, .bf16_since = 22),
    REAL("Acosh", ACOSH, .bf16_since = 22),
    BINARY("Add", ADD, .traits = OP_ADDS | OP_PASSES_EXTREMES | OP_READS_CODES_FREELY),
    BINARY("And", AND),
    REAL("Asin", ASIN, .bf16_since = 22),
    REAL("Asinh", ASINH, .bf16_since = 22),
    REAL("Atan", ATAN, .bf16_since = 22),
    REAL("Atanh", ATANH, .bf16_since = 22),
    {"BitCast", 1, 1, 1, lower_bit_cast, type_cast_to, .traits = OP_FIXED_TYPES},
    {"BitShift", 2, 2, 1, lower_bit_shift},
    BINARY("BitwiseAnd", AND),
    UNARY("BitwiseNot", NOT),
    BINARY("BitwiseOr", OR),
    BINARY("BitwiseXor", XOR),
    {"Cast", 1, 1, 1, lower_cast, type_cast_to},
    {"CastLike", 2, 2, 1, lower_cast, type_of_second_input},
    REAL("Ceil", CEIL, .traits = OP_STEPS),
    {"Clip", 1, 3, 1, lower_clip},
    REAL("Cos", COS, .traits = OP_PERIODIC | OP_BOUNDED, .bf16_since = 22),
    REAL("Cosh", COSH, .bf16_since = 22),
    BINARY("Div", DIV),
    {"Equal", 2, 2, 1, lower_combination, type_is_bool, SCALAR_EQUAL},
    REAL("Erf", ERF),
    REAL("Exp", EXP, .traits = OP_EXPLODES),
    REAL("Expm1", EXPM1),
    REAL("Floor", FLOOR, .traits = OP_STEPS),
    {"Greater", 2, 2, 1, lower_swapped, type_is_bool, SCALAR_LESS},
    {"GreaterOrEqual", 2, 2, 1, lower_swapped, type_is_bool, SCALAR_LESS_EQUAL},
    {"Identity", 1, 1, 1, lower_identity, .traits = OP_REARRANGES},
    {"IsInf", 1, 1, 1, lower_is_inf, type_is_bool, .fp16_since = 20, .bf16_since = 22},
    {"IsNaN", 1, 1, 1, lower_unary, type_is_bool, SCALAR_IS_NAN},
    {"Less", 2, 2, 1, lower_combination, type_is_bool, SCALAR_LESS},
    {"LessOrEqual", 2, 2, 1, lower_combination, type_is_bool, SCALAR_LESS_EQUAL},
    REAL("Log", LOG),
    REAL("Log1p", LOG1P),
    {"Max", 1, MANY, 1, lower_combination, .variant = SCALAR_MAX, .traits = OP_PASSES_EXTREMES},
    {"Mean", 1, MANY, 1, lower_mean},
    {"Min", 1, MANY, 1, lower_combination, .variant = SCALAR_MIN, .traits = OP_PASSES_EXTREMES},
    {"Mod", 2, 2, 1, lower_mod, .traits = OP_STEPS},
    BINARY("Mul", MUL, .traits = OP_PASSES_EXTREMES),
    UNARY("Neg", NEGATE),
    UNARY("Not", NOT),
    BINARY("Or", OR),
    {"Pow", 2, 2, 1, lower_pow, .traits = OP_EXPLODES},
    {"Reciprocal", 1, 1, 1, lower_reciprocal},
    REAL("Round", ROUND, .traits = OP_STEPS, .bf16_since = 22),
    REAL("Sigmoid", SIGMOID, .traits = OP_BOUNDED),
    {"Sign", 1, 1, 1, lower_sign},
    REAL("Sin", SIN, .traits = OP_PERIODIC | OP_BOUNDED, .bf16_since = 22),
    REAL("Sinh", SINH, .bf16_since = 22),
    REAL("Sqrt", SQRT),
    BINARY("Sub", SUB, .traits = OP_ADDS | OP_PASSES_EXTREMES),
    {"Sum", 1, MANY, 1, lower_combination, .variant = SCALAR_ADD, .traits = OP_ABSORBS_RELU},
    REAL("Tan", TAN, .traits = OP_PERIODIC, .bf16_since = 22),
    REAL("Tanh", TANH, .traits = OP_BOUNDED),
    {"Where", 3, 3, 1, lower_where, type_of_second_input, .traits = OP_PASSES_EXTREMES},
    BINARY("Xor", XOR),
};

const OperatorFamily elementwise_family = {"Arithmetic, logic and casts", operators, COUNT_OF(operators)};
