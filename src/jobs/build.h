/* The steps of the jobs that rewrite a model and check it: build, autocast, quantize, repair, refit and tune. */
#pragma once

#include "jobs/page.h"
#include "precision/precision.h"

typedef struct Build {
    Job *job;
    bool is_for_engine;
    Source reference;
    Samples samples;
    Inventory inventory; /* of the samples, if the precision is lowered */
    Limits limits;
    Limits limits_on_data; /* the same, less a score that is for the validation data */
    const char *device;
    LoweredModel lowered;
    Bytes kernels; /* of the last engine that was written */

    const Predecessor *predecessor; /* of a refit */
    bool is_unjudged;               /* build_lower leaves a model, but no engine and no verdict */
} Build;

Destination build_destination(const Build *build);
PageSubject build_page_subject(const Build *build);
double held_out_share(const Settings *settings);
Status build_open(Build *build, Error *err);
/* Leaves a verdict, which may be a miss. */
Status build_lower(Build *build, Error *err);
/* Judges the lowered model again, with the source's route as it is now. */
Status build_check(Build *build, Error *err);
/* Validates and reports, and fails with KILN_CHECK_MISSED unless it has passed. */
Status build_conclude(Build *build, Error *err);
Status build_write_engine(Build *build, const char *path, Error *err);
/* Writes the job's output, and the recipe of a mix. */
Status build_write(Build *build, Error *err);
