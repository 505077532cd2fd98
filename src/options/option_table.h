#pragma once

#include "options/setters.h"

/* Whether a sweep hands an option on: to the workers that build its trials, or also to those that only plan. */
typedef enum Forwarding { NOT_FORWARDED, TO_TRIALS, TO_ALL_WORKERS } Forwarding;

typedef struct Option {
    kiln_option_info info;
    Setter *set; /* null for "config" */
    size_t offset;
    Forwarding forwarding;
} Option;

/* Null if there is none of that name. */
const Option *option_find(const char *name);
