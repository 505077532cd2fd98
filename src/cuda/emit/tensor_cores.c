#include "cuda/emit/tensor_cores.h"

bool may_use_wgmma(const Problem *problem)
{
    return problem->hardware->has_wgmma && !route_is(problem->route, KNOB_TENSOR_CORES, "ampere");
}

bool may_use_clusters(const Problem *problem)
{
    return problem->hardware->has_clusters && !route_is(problem->route, KNOB_TENSOR_CORES, "ampere");
}

const char *type_refusal(const Problem *problem)
{
    if (route_is(problem->route, KNOB_TENSOR_CORES, "off"))
        return "the route turns tensor cores off";
    switch (problem->kernel->operands[0].type) {
    case KILN_F32:
        if (!route_is(problem->route, KNOB_TF32, "on"))
            return "tensor cores do not multiply in FP32; use --precision fp16 or tf32";
        return problem->hardware->has_bf16 ? NULL : "this GPU's tensor cores have no TF32; use --precision fp16";
    case KILN_BF16:
        return problem->hardware->has_bf16 ? NULL : "this GPU's tensor cores have no BF16; use --precision fp16";
    case KILN_F16:
    case KILN_E4M3:
    case KILN_I8:
        return NULL;
    default:
        return "tensor cores do not multiply this type";
    }
}

bool promotes_sums(const Problem *problem)
{
    return problem->kernel->operands[0].type == KILN_E4M3 && route_is(problem->route, KNOB_FP8_SUMS, "promoted");
}

bool has_mma_width(int width)
{
    return width <= 32 ? width % 8 == 0 : width <= 128 ? width % 16 == 0 : width == 160 || width == 192;
}

const char *mma_kind(DType type)
{
    static const char *const kinds[] = {[KILN_F16] = "k16.f32.f16.f16",
                                        [KILN_BF16] = "k16.f32.bf16.bf16",
                                        [KILN_E4M3] = "k32.f32.e4m3.e4m3",
                                        [KILN_I8] = "k32.s32.s8.s8",
                                        [KILN_F32] = "k8.f32.tf32.tf32"};
    return kinds[type];
}

void define_mma(Draft *draft, DType type, int width)
{
    const char *flags = dtype_size(type) == 2 ? ", 1, 1, 0, 0" : ", 1, 1";
    text_format(&draft->constants,
                "#define MMA_N %d\n#define MMA_KIND \"%s\"\n#define MMA_TAIL \"%s\"\n#define MMA_SUM \"+%c\"\n", width,
                mma_kind(type), type == KILN_I8 ? "" : flags, type == KILN_I8 ? 'r' : 'f');
}

void emit_mma(Draft *draft, const char *name, DType type, int width, MmaOperands operands)
{
    static const char *const transpositions[] = {
        [BOTH_IN_MEMORY] = ", 0, 0", [LEFT_IN_REGISTERS] = ", 0", [LEFT_IN_REGISTERS_RIGHT_ACROSS] = ", 1"};
    const bool reads_registers = operands != BOTH_IN_MEMORY;
    const int count = width / 2;
    EMIT(draft, "DEVICE void %s(float *d, %sa, u64 b, u32 adds)\n{\n", name, reads_registers ? "const u32 *" : "u64 ");
    EMIT(draft, "    asm volatile(\"{ .reg .pred p; setp.ne.u32 p, %%%d, 0; wgmma.mma_async.sync.aligned.m64n%d%s {",
         count, width, mma_kind(type));
    for (int i = 0; i < count; i++)
        EMIT(draft, "%s%%%d", i ? "," : "", i);
    if (reads_registers)
        EMIT(draft, "}, {%%%d,%%%d,%%%d,%%%d}", count + 2, count + 3, count + 4, count + 5);
    else
        EMIT(draft, "}, %%%d", count + 2);
    EMIT(draft, ", %%%d, p, 1, 1%s; }\"\n        :", count + 1, dtype_size(type) == 2 ? transpositions[operands] : "");
    for (int i = 0; i < count; i++)
        EMIT(draft, "%s \"+f\"(d[%d])", i ? "," : "", i);
    EMIT(draft, "\n        : \"r\"(adds), \"l\"(b), %s);\n}\n\n",
         reads_registers ? "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])" : "\"l\"(a)");
}

/* All of a multiprocessor's, less the loader's. A lone warpgroup leaves half for another block. */
int registers_among(int groups)
{
    return (const int[]){200, 240, 160, 112}[groups - 1];
}
