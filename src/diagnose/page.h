/* A job's report as one HTML file that needs no network. */
#pragma once

#include "base/json.h"

const char *report_page(Arena *arena, const json_t *report);
