/* What the families' estimates share. Times are in microseconds. The constants here and in the families were fitted to
 * the times of all tactics on an H200 (see docs/tuning.md). */
#pragma once

#include "plan/family.h"

/* The least that any kernel takes. */
#define LAUNCH_MICROSECONDS 2.0

double clocks_in_microseconds(const Problem *problem, double clocks);
/* To move the kernel's tensors once. */
double memory_microseconds(const Problem *problem);
/* To read that many bytes from L2. */
double cache_microseconds(const Problem *problem, double bytes);
/* To issue that many instructions for each of `threads`, spread over the whole GPU. */
double issue_microseconds(const Problem *problem, double threads, double instructions);
/* Of two limits that overlap, though not perfectly. */
double overlapped(double a, double b);
