/* Prints docs/operators.md from the table of operators. */
#include <stdio.h>

#include "onnx/onnx.h"
#include "ops/expand/expand.h"
#include "ops/ops.h"

static void print_family(const OperatorFamily *family)
{
    printf("| %s | ", family->title);
    for (int i = 0; i < family->count; i++)
        if (!family->operators[i].domain)
            printf("%s%s", i ? ", " : "", family->operators[i].name);
    printf(" |\n");
}

static void print_vendors(void)
{
    printf(
        "\n## Other tools' operators\n\n"
        "These become standard operators as the model is read, so they fuse and quantize like any others, and an ONNX "
        "file\nthat kiln writes no longer has them. That raises the model's opset to between %d and 23. An input or an "
        "attribute\nthat kiln does not know is refused by name. ONNX Runtime's are in `com.microsoft`, and plug-ins "
        "may "
        "be in any domain.\n\n| Family | Operators |\n|---|---|\n",
        EXPANSION_OPSET);
    const VendorFamily *family;
    for (int i = 0; (family = vendor_family(i)); i++) {
        printf("| %s | ", family->title);
        for (int j = 0; j < family->count; j++)
            printf("%s%s", j ? ", " : "", family->operators[j].name);
        printf(" |\n");
    }
    printf("\n| Operator | Note |\n|---|---|\n");
    for (int i = 0; (family = vendor_family(i)); i++)
        for (const Vendor *op = family->operators; op < family->operators + family->count; op++)
            if (op->note)
                printf("| %s | %s |\n", op->name, op->note);
}

int main(void)
{
    printf(
        "# Operators\n\n<!-- Written by `make docs` from the table in src/ops. -->\n\n"
        "kiln takes opsets 7 to %d and ranks up to %d, on both devices. It inlines a model's own functions, and reads\n"
        "Constant, `TRT_FP8QuantizeLinear` and `TRT_FP8DequantizeLinear` too. From `com.microsoft` it reads Q, DQ, "
        "QGemm\n"
        "and QLinearAdd, AveragePool, Concat, GlobalAveragePool, LeakyRelu, Mul, Sigmoid, Softmax and Where.\n\nTypes:",
        ONNX_NEWEST_OPSET, MAX_MODEL_RANK);
    for (int type = 0; type <= KILN_I4; type++)
        if (dtype_is_supported(type))
            printf("%s %s", type > KILN_F32 ? "," : "", dtype_name(type));
    printf(". `fp8` is E4M3.\n\n"
           "It refuses by name: strings, sequences, optionals, training, random numbers, image decoding, "
           "DequantizePacked,\n"
           "and the rest of other domains.\n\n| Family | Operators |\n|---|---|\n");
    const OperatorFamily *family;
    for (int i = 0; (family = operator_family(i)); i++)
        print_family(family);
    printf("\n## Notes\n\n| Operator | Note |\n|---|---|\n");
    for (int i = 0; (family = operator_family(i)); i++)
        for (const Operator *op = family->operators; op < family->operators + family->count; op++)
            if (op->note)
                printf("| %s | %s |\n", op->name, op->note);
    print_vendors();
    return 0;
}
