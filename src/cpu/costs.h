/* A rough model of a processor, good enough to rank families and to show where the time goes. */
#pragma once

#include "plan/family.h"

/* For a family whose products reach that share of the peak in FP32. */
double cpu_microseconds(const Problem *problem, double share_of_peak);
