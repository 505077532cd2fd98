/* How photos are prepared for a source's model, and what an engine remembers of its inputs. */
#pragma once

#include "jobs/source.h"

/* Sets the source's `photo`: the options, over what an engine remembers, or else over a preprocessor_config.json. */
void choose_preparation(Source *source, const ModelFile *file);
/* Fails, with the remedy, unless it is known how photos are scaled. */
Status require_scaling(const Source *source, Error *err);

/* Puts in the record of an engine built from `source` how its photos are prepared, and the range of each input's values
 * in `calibration`, which may be null. */
Status remember_inputs(Arena *arena, const Source *source, const Samples *calibration, json_t *record, Error *err);
/* Warns of the first input that is far from the range that the engine remembers, and tells whether there was one. */
bool warn_of_strange_input(Arena *arena, const Source *source, const Sample *sample);
