/* The two losses of the standard domain. */
#include "ops/algebra.h"
#include "ops/indices.h"

static void give_loss(Op *op, Prim *log_probabilities)
{
    static const char *const reductions[] = {"mean", "sum", "none", NULL};
    enum { MEAN, SUM, NONE };
    Program *p = op->p;
    const DType type = log_probabilities->type;
    Prim *labels = prim_cast(p, expect_shape(op->in[1], "the target", shape_remove(op->in[0]->shape, 1)), KILN_I64);
    Prim *counts = NULL;
    if (node_attribute(op->node, "ignore_index", ATTRIBUTE_INT)) {
        counts =
            prim_unary(p, SCALAR_NOT, with_integer(p, SCALAR_EQUAL, labels, node_int(op->node, "ignore_index", 0)));
        labels = keep_where(p, counts, labels, 0);
    }
    labels = op_checked_range(op, labels, op->in[0]->shape.dims[1]);
    Prim *weights =
        op_input(op, 2)
            ? take(p, widen(p, expect_shape(op->in[2], "weight", SHAPE(op->in[0]->shape.dims[1]))), labels, 0)
            : prim_fill(p, type, &labels->shape, 1);
    Prim *losses = squeeze(p, take_along(p, log_probabilities, unsqueeze(p, labels, 1), 1), 1);
    losses = multiply(p, prim_unary(p, SCALAR_NEGATE, losses), weights);
    if (counts) {
        losses = keep_where(p, counts, losses, 0);
        weights = keep_where(p, counts, weights, 0);
    }
    const int reduction = op_choice(op, "reduction", reductions);
    const uint32_t all = axes_between(0, labels->shape.rank);
    if (reduction != NONE)
        losses = sum_over(p, losses, all);
    if (reduction == MEAN)
        losses = divide(p, losses, sum_over(p, weights, all));
    op_output(op, 0, prim_cast(p, reduction == NONE ? losses : reshape_to(p, losses, (Shape){0}), op->in[0]->type));
}

static void lower_log_likelihood(Op *op)
{
    give_loss(op, widen(op->p, op_input_of_rank(op, 0, 2, MAX_MODEL_RANK)));
}

static void lower_cross_entropy(Op *op)
{
    Prim *log_probabilities = log_softmax(op->p, widen(op->p, op_input_of_rank(op, 0, 2, MAX_MODEL_RANK)), 1);
    give_loss(op, log_probabilities);
    op_output(op, 1, prim_cast(op->p, log_probabilities, op->in[0]->type));
}

static const Operator operators[] = {
    {"NegativeLogLikelihoodLoss", 2, 3, 1, lower_log_likelihood, .bf16_since = 22},
    {"SoftmaxCrossEntropyLoss", 2, 3, 2, lower_cross_entropy},
};

const OperatorFamily loss_family = {"Losses", operators, COUNT_OF(operators)};
