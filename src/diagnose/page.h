/* A job's report as one HTML file that needs no network. */
#pragma once

#include "diagnose/layers.h"

/* For each output that looks like an image, a coarse map of its error on the first sample. Belongs to the arena. */
Status map_errors(Arena *arena, const Version *lowered, const Version *reference, const Samples *samples, json_t **maps,
                  Error *err);

const char *report_page(Arena *arena, const json_t *report);
