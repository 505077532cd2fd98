/* Prints docs/operators.md from the table of operators. */
#include <stdio.h>
#include <string.h>

#include "onnx/onnx.h"
#include "ops/expand/expand.h"
#include "ops/ops.h"

static const char RANDOM_NUMBERS[] =
    "\n## Random numbers\n\n"
    "Every run draws new numbers, and so does every turn of a loop. They depend only on `--seed`, on how many runs the "
    "engine\n"
    "has made, and on the node's `seed` attribute, or its name if it has none. So a program gets the same numbers each "
    "time\n"
    "that it starts, unless it gives another seed. They are not ONNX Runtime's, and not fit for secrets.\n"
    "In a check, the reference and the candidate draw the same numbers for each batch.\n";

static const char SEQUENCES[] = "\n## Sequences and optionals\n\n"
                                "ConcatFromSequence, Optional, OptionalGetElement, OptionalHasElement, SequenceAt, "
                                "SequenceConstruct, SequenceEmpty,\n"
                                "SequenceErase, SequenceInsert, SequenceLength, SequenceMap and SplitToSequence become "
                                "operators on tensors as the model\n"
                                "is read. A sequence or an optional may pass through If and Loop, but may not be an "
                                "input or an output of the model.\n"
                                "Elements may differ in shape. They must share a rank if the sequence passes through a "
                                "graph, or if a position in it is\n"
                                "computed. A sequence that grows in a loop of over 64 turns, or in one that data ends, "
                                "is planned anew at each length.\n";

static void print_family(const OperatorFamily *family)
{
    printf("| %s | ", family->title);
    for (int i = 0; i < family->count; i++)
        if (!family->operators[i].domain || !strcmp(family->operators[i].domain, ANY_DOMAIN))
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
           "It refuses by name: strings, training, image decoding, DequantizePacked, `ai.onnx.ml` and the rest of "
           "other domains.\n\n| Family | Operators |\n|---|---|\n");
    const OperatorFamily *family;
    for (int i = 0; (family = operator_family(i)); i++)
        print_family(family);
    printf("\n## Notes\n\n| Operator | Note |\n|---|---|\n");
    for (int i = 0; (family = operator_family(i)); i++)
        for (const Operator *op = family->operators; op < family->operators + family->count; op++)
            if (op->note)
                printf("| %s | %s |\n", op->name, op->note);
    printf("%s%s", RANDOM_NUMBERS, SEQUENCES);
    print_vendors();
    return 0;
}
