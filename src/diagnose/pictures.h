/* The samples that a check found worst, drawn for the page. */
#pragma once

#include "diagnose/suspects.h"

typedef struct Sitting {
    const Version *lowered;
    const Version *reference;  /* null if it is only saved outputs, and then only inputs are drawn */
    const Samples *samples;    /* that the check was on */
    const PhotoOptions *photo; /* how images were made into inputs, as far as that is known */
} Sitting;

/* An array that belongs to the arena. Each item is one of the check's "worst_samples", with pictures of its "inputs",
 * and for its "output" either "maps" or "points". A picture has a "width", and its "pixels" in hexadecimal. */
Status picture_worst_samples(Arena *arena, const Sitting *sitting, const json_t *check, json_t **pictures, Error *err);
