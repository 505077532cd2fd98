#include "measure/roofline.h"

#include <math.h>

Floor kernel_floor(const Kernel *kernel, const Route *route, const Rates *rates)
{
    const double rate = product_rate(kernel, route, rates);
    const double arithmetic = kernel_flops(kernel) / rate, memory = kernel_bytes(kernel) / rates->bytes;
    return (Floor){1e3 * fmax(arithmetic, memory), memory > arithmetic};
}
