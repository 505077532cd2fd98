/* The activations of recurrent layers, under ONNX's names. The quick ones are about as good as 16 bits. */
#pragma once

template <class T, bool IS_QUICK> struct Activations {
    using Real = Held<T>;
    float alpha, beta;

    DEVICE Real Sigmoid(Real x) const
    {
        return IS_QUICK ? scalar::quick_reciprocal(1 + scalar::quick_exp2(x * -scalar::LOG2_E)) : 1 / (1 + exp(-x));
    }
    DEVICE Real Tanh(Real x) const
    {
        return IS_QUICK ? scalar::quick_tanh(x) : tanh(x);
    }
    DEVICE Real Relu(Real x) const
    {
        return scalar::max<T>(x, 0);
    }
    DEVICE Real Affine(Real x) const
    {
        return alpha * x + beta;
    }
    DEVICE Real LeakyRelu(Real x) const
    {
        return x < 0 ? alpha * x : x;
    }
    DEVICE Real ThresholdedRelu(Real x) const
    {
        return x > alpha ? x : 0;
    }
    DEVICE Real ScaledTanh(Real x) const
    {
        return alpha * Tanh(beta * x);
    }
    DEVICE Real HardSigmoid(Real x) const
    {
        return scalar::min<T>(Relu(Affine(x)), 1);
    }
    DEVICE Real Elu(Real x) const
    {
        return x < 0 ? alpha * expm1(x) : x;
    }
    DEVICE Real Softsign(Real x) const
    {
        return x / (1 + fabs(x));
    }
    DEVICE Real Softplus(Real x) const
    {
        return Relu(x) + log1p(exp(-fabs(x)));
    }
};
