#include "measure/roofline.h"

#include <math.h>

Floor kernel_floor(const Kernel *kernel, const Route *route, const Rates *rates)
{
    const DType type = kernel->operands[0].type;
    const double rate = type == KILN_I8                                        ? rates->int8
                        : type == KILN_E4M3                                    ? rates->fp8
                        : type == KILN_F16 || type == KILN_BF16                ? rates->fp16
                        : type == KILN_F32 && route_is(route, KNOB_TF32, "on") ? rates->tf32
                                                                               : rates->fp32;
    const double arithmetic = kernel_flops(kernel) / rate, memory = kernel_bytes(kernel) / rates->bytes;
    return (Floor){1e3 * fmax(arithmetic, memory), memory > arithmetic};
}
