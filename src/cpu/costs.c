#include "cpu/costs.h"

double cpu_microseconds(const Problem *problem, double share_of_peak)
{
    /* Of one thread in a microsecond, with AVX2 at 3 GHz. */
    const double flops = 96e3, bytes = 10e3, steps = 8e3;
    const Kernel *kernel = problem->kernel;
    const double step_count = (double)shape_count(&kernel->space) * kernel->steps.count / kernel_part_count(kernel);
    const double work =
        kernel_flops(kernel) / (flops * share_of_peak) + kernel_bytes(kernel) / bytes + step_count / steps;
    return 1 + work / problem->hardware->multiprocessors;
}
