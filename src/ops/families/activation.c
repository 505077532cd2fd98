#include "ops/families/activation.h"

#include <math.h>
#include <strings.h>

#define ACTIVATION(name) \
    static Prim *name(Program *p, Prim *x, __attribute__((unused)) double alpha, __attribute__((unused)) double beta)

static Prim *exceeds(Program *p, Prim *x, double number)
{
    return prim_binary(p, SCALAR_LESS, prim_number(p, x->type, number), x);
}

static Prim *if_negative(Program *p, Prim *x, Prim *result)
{
    return prim_select(p, prim_with_number(p, SCALAR_LESS, x, 0), result, x);
}

ACTIVATION(affine)
{
    return shift_by(p, scale_by(p, x, alpha), beta);
}
ACTIVATION(relu)
{
    return prim_with_number(p, SCALAR_MAX, x, 0);
}
ACTIVATION(leaky_relu)
{
    return if_negative(p, x, scale_by(p, x, alpha));
}
ACTIVATION(thresholded_relu)
{
    return keep_where(p, exceeds(p, x, alpha), x, 0);
}
ACTIVATION(elu)
{
    return if_negative(p, x, scale_by(p, prim_unary(p, SCALAR_EXPM1, x), alpha));
}
ACTIVATION(selu)
{
    return scale_by(p, elu(p, x, alpha, 0), beta);
}
ACTIVATION(celu)
{
    return if_negative(p, x, scale_by(p, prim_unary(p, SCALAR_EXPM1, scale_by(p, x, 1 / alpha)), alpha));
}
ACTIVATION(sigmoid)
{
    return prim_unary(p, SCALAR_SIGMOID, x);
}
ACTIVATION(plain_tanh)
{
    return prim_unary(p, SCALAR_TANH, x);
}
ACTIVATION(scaled_tanh)
{
    return scale_by(p, prim_unary(p, SCALAR_TANH, scale_by(p, x, beta)), alpha);
}
ACTIVATION(hard_sigmoid)
{
    return clamp(p, affine(p, x, alpha, beta), 0, 1);
}
ACTIVATION(hard_swish)
{
    return multiply(p, x, hard_sigmoid(p, x, 1.0 / 6, 0.5));
}
ACTIVATION(swish)
{
    return multiply(p, x, prim_unary(p, SCALAR_SIGMOID, scale_by(p, x, alpha)));
}
ACTIVATION(softsign)
{
    return divide(p, x, shift_by(p, prim_unary(p, SCALAR_ABS, x), 1));
}

ACTIVATION(softplus)
{
    Prim *small = prim_unary(p, SCALAR_EXP, prim_unary(p, SCALAR_NEGATE, prim_unary(p, SCALAR_ABS, x)));
    return add(p, relu(p, x, 0, 0), prim_unary(p, SCALAR_LOG1P, small));
}

ACTIVATION(mish)
{
    return multiply(p, x, prim_unary(p, SCALAR_TANH, softplus(p, x, 0, 0)));
}

static const Activation activations[] = {
    {"Affine", 2, 1, 0, affine},
    {"Celu", 1, 1, 0, celu},
    {"Elu", 1, 1, 0, elu},
    {"HardSigmoid", 2, 0.2F, 0.5F, hard_sigmoid},
    {"HardSwish", 0, 0, 0, hard_swish},
    {"LeakyRelu", 1, 0.01F, 0, leaky_relu},
    {"Mish", 0, 0, 0, mish},
    {"Relu", 0, 0, 0, relu},
    {"ScaledTanh", 2, 1, 1, scaled_tanh},
    {"Selu", 2, 1.67326319217681884765625F, 1.05070102214813232421875F, selu},
    {"Sigmoid", 0, 0, 0, sigmoid},
    {"Softplus", 0, 0, 0, softplus},
    {"Softsign", 0, 0, 0, softsign},
    {"SwiGLU", 1, 1, 0, swish},
    {"Swish", 1, 1, 0, swish},
    {"Tanh", 0, 0, 0, plain_tanh},
    {"ThresholdedRelu", 1, 1, 0, thresholded_relu},
};

Activation activation_named(const char *name)
{
    for (int i = 0; i < COUNT_OF(activations); i++)
        if (!strcasecmp(activations[i].name, name))
            return activations[i];
    raise_error(KILN_UNSUPPORTED, "there is no activation \"%s\"", name);
}

/* The gated operators multiply by their second input. */
static void give(Op *op, Prim *y)
{
    Prim *linear = widen(op->p, expect_shape(op_input(op, 1), "B", y->shape));
    op_output(op, 0, prim_cast(op->p, linear ? multiply(op->p, y, linear) : y, op->in[0]->type));
}

static void lower_activation(Op *op)
{
    const Activation named = activation_named(op->node->op_type);
    const float beta = node_float(op->node, node_is(op->node, "Selu") ? "gamma" : "beta", named.beta);
    give(op, named.apply(op->p, widen(op->p, op->in[0]), node_float(op->node, "alpha", named.alpha), beta));
}

static void lower_gelu(Op *op)
{
    static const char *const approximations[] = {"none", "tanh", NULL};
    Program *p = op->p;
    Prim *x = widen(p, op->in[0]), *step;
    if (op_choice(op, "approximate", approximations))
        step = prim_unary(p, SCALAR_TANH,
                          multiply(p, x, affine(p, multiply(p, x, x), 0.044715 * sqrt(M_2_PI), sqrt(M_2_PI))));
    else
        step = prim_unary(p, SCALAR_ERF, scale_by(p, x, M_SQRT1_2));
    give(op, multiply(p, x, affine(p, step, 0.5, 0.5)));
}

static void lower_prelu(Op *op)
{
    Prim *x = op->in[0];
    op_output(op, 0, if_negative(op->p, x, multiply(op->p, x, prim_broadcast(op->p, op->in[1], &x->shape))));
}

static void lower_shrink(Op *op)
{
    Program *p = op->p;
    const double bias = node_float(op->node, "bias", 0), edge = node_float(op->node, "lambd", 0.5F);
    Prim *x = dtype_is_float(op->in[0]->type) ? widen(p, op->in[0]) : prim_cast(p, op->in[0], KILN_F64);
    Prim *unless_low = keep_where(p, exceeds(p, x, edge), shift_by(p, x, -bias), 0);
    give(op, prim_select(p, prim_with_number(p, SCALAR_LESS, x, -edge), shift_by(p, x, bias), unless_low));
}

static const Operator operators[] = {
    {"Celu", 1, 1, 1, lower_activation, .traits = OP_FIXED_TYPES},
    {"Elu", 1, 1, 1, lower_activation, .bf16_since = 22},
    {"GeGLU", 2, 2, 1, lower_gelu},
    {"Gelu", 1, 1, 1, lower_gelu},
    {"HardSigmoid", 1, 1, 1, lower_activation, .bf16_since = 22},
    {"HardSwish", 1, 1, 1, lower_activation, .bf16_since = 22},
    {"LeakyRelu", 1, 1, 1, lower_activation},
    {"Mish", 1, 1, 1, lower_activation, .bf16_since = 22},
    {"PRelu", 2, 2, 1, lower_prelu},
    {"Relu", 1, 1, 1, lower_activation},
    {"Selu", 1, 1, 1, lower_activation, .bf16_since = 22},
    {"Shrink", 1, 1, 1, lower_shrink, .bf16_since = NOT_YET},
    {"Softplus", 1, 1, 1, lower_activation, .bf16_since = 22},
    {"Softsign", 1, 1, 1, lower_activation, .bf16_since = 22},
    {"SwiGLU", 2, 2, 1, lower_activation},
    {"Swish", 1, 1, 1, lower_activation},
    {"ThresholdedRelu", 1, 1, 1, lower_activation, .bf16_since = 22},
};

const OperatorFamily activation_family = {"Activations", operators, COUNT_OF(operators)};
