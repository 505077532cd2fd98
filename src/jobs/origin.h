/* What an engine remembers of the model and the options that it was built from, so that it can take new weights.
 * docs/engine-format.md has the keys. */
#pragma once

#include "jobs/job.h"

/* Puts "origin" in the record of an engine that `job` has built. `choices` is null unless it lowered the precision. */
Status remember_origin(const Job *job, json_t *choices, json_t *record, Error *err);

/* Assigns the options that the engine was built with. */
Status recall_options(const json_t *origin, bool takes_limits, Settings *settings, Error *err);
/* Fails, naming the first difference, unless the model differs from the engine's own in its weights alone. */
Status check_structure(Arena *arena, const json_t *origin, const Model *model, Error *err);
