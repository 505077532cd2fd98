#pragma once

#include "options/setters.h"

typedef struct Option {
    kiln_option_info info;
    Setter *set; /* null for "config" */
    size_t offset;
} Option;

/* Null if there is none of that name. */
const Option *option_find(const char *name);
