/* Small codes packed into words. Groups of codes are numbers in some radix, and their bits form one stream. */
#include "ops/algebra.h"

typedef struct BitPacking {
    int64_t radix, group_size, group_bits;
    int axis, last;
} BitPacking;

static BitPacking read_packing(Op *op)
{
    const int64_t bits = node_int(op->node, "bits", 0), rank = op_input_of_rank(op, 0, 1, MAX_MODEL_RANK)->shape.rank;
    BitPacking packing = {bits >= 1 && bits <= 8 ? 1 << bits : op_count(op, "radix", 0), op_count(op, "group_size", 1),
                          0, normal_axis(node_int(op->node, "axis", -1), rank), (int)rank - 1};
    if (packing.radix < 2)
        raise_error(KILN_BAD_MODEL, "radix must be 2 or more");
    int64_t choices = 1;
    for (int64_t i = 0; i < packing.group_size; i++)
        choices = checked_mul(choices, packing.radix);
    packing.group_bits = 64 - __builtin_clzll(choices - 1);
    return packing;
}

static Prim *powers(Program *p, int64_t radix, int64_t count)
{
    return prim_binary(p, SCALAR_POW, prim_integer(p, KILN_I64, radix), counting(p, KILN_I64, count, 0, 1));
}

/* Along the last axis, each number becomes `count` digits, the least significant first. */
static Prim *to_digits(Program *p, Prim *x, int64_t radix, int64_t count)
{
    const int last = (int)x->shape.rank - 1;
    Prim *digits = with_integer(p, SCALAR_REM, divide(p, unsqueeze(p, x, last + 1), powers(p, radix, count)), radix);
    return reshape_to(p, digits, shape_with(x->shape, last, checked_mul(x->shape.dims[last], count)));
}

/* The inverse. Zeros fill the last number. */
static Prim *from_digits(Program *p, Prim *x, int64_t radix, int64_t count)
{
    const int last = (int)x->shape.rank - 1;
    const int64_t numbers = ceil_div(x->shape.dims[last], count);
    x = pad_axis(p, x, last, 0, numbers * count - x->shape.dims[last], prim_integer(p, KILN_I64, 0));
    x = reshape_to(p, x, shape_insert(shape_with(x->shape, last, numbers), last + 1, count));
    return squeeze(p, sum_over(p, multiply(p, x, powers(p, radix, count)), 1U << (last + 1)), last + 1);
}

static DType packed_type(const Node *node, int output)
{
    (void)output;
    return type_attribute(node, "output_type", KILN_U8);
}

static void lower_pack(Op *op)
{
    Program *p = op->p;
    const BitPacking how = read_packing(op);
    const DType type = packed_type(op->node, 0);
    Prim *codes = prim_move_axis(p, prim_cast(p, op->in[0], KILN_I64), how.axis, how.last);
    Prim *bits = to_digits(p, from_digits(p, codes, how.radix, how.group_size), 2, how.group_bits);
    op_output(
        op, 0,
        prim_move_axis(p, prim_cast(p, from_digits(p, bits, 2, 8L * dtype_size(type)), type), how.last, how.axis));
}

static void lower_unpack(Op *op)
{
    Program *p = op->p;
    const BitPacking how = read_packing(op);
    Prim *words = prim_move_axis(p, prim_cast(p, op->in[0], KILN_I64), how.axis, how.last);
    Prim *groups = from_digits(p, to_digits(p, words, 2, 8L * dtype_size(op->in[0]->type)), 2, how.group_bits);
    Prim *codes = prim_slice(p, to_digits(p, groups, how.radix, how.group_size), how.last, 0, op_int(op, 1, 0), 1);
    op_output(op, 0, prim_move_axis(p, prim_cast(p, codes, KILN_U8), how.last, how.axis));
}

static const Operator operators[] = {
    {"Pack", 1, 1, 1, lower_pack, packed_type},
    {"Unpack", 2, 2, 1, lower_unpack, packed_type},
};

const OperatorFamily packing_family = {"Packing", operators, COUNT_OF(operators)};
