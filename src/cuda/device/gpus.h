/* The table of GPUs. */
#pragma once

#include "plan/hardware.h"

enum { OLDEST_CAPABILITY = 75 };

/* What tells the cards of one generation apart. */
typedef struct Card {
    const char *name;
    int multiprocessors;
    double hertz, bytes_a_second;
} Card;

/* A capability is 86 for 8.6, and no less than the oldest. With no `card`, a well-known one stands in. */
Hardware gpu_hardware(int capability, const char *target, const Card *card);
