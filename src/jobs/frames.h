#pragma once

#include "data/photo.h"
#include "engine/engine.h"

/* Makes each image input of a model take UINT8 frames, RGB with the channels last, and puts the photos' arithmetic in
 * the graph. The range is brought to the new layout. */
Status take_frames(Model *model, const PhotoOptions *photo, ShapeRange *range, Error *err);
/* Whether its images are all UINT8, as they are after that. */
bool takes_bytes(const Model *model);
