#include "cuda/emit/costs.h"

#include <math.h>

double clocks_in_microseconds(const Problem *problem, double clocks)
{
    return 1e6 * clocks / problem->hardware->hertz;
}

double memory_microseconds(const Problem *problem)
{
    const double reached = 0.85; /* of the data sheet's rate */
    return 1e6 * kernel_bytes(problem->kernel) / (reached * problem->hardware->rates.bytes);
}

double cache_microseconds(const Problem *problem, double bytes)
{
    const double bytes_a_clock = 66; /* for each multiprocessor */
    return clocks_in_microseconds(problem, bytes / bytes_a_clock / problem->hardware->multiprocessors);
}

double issue_microseconds(const Problem *problem, double threads, double instructions)
{
    const double lanes = 128; /* of a multiprocessor */
    return clocks_in_microseconds(problem, threads * instructions / lanes / problem->hardware->multiprocessors);
}

double overlapped(double a, double b)
{
    return cbrt(a * a * a + b * b * b);
}
